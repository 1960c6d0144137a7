import pytest

from cagserver.documents.question_files import read_questions, read_rows
from cagserver.errors import CagError

COLUMNS = [("question",), ("answers", "answer")]


@pytest.mark.parametrize(
    "data",
    [
        b'{"question": "Caf\\u00e9, or tea?", "answers": "tea"}\r\n\r\n',
        b'\r{"question": "Caf\\u00e9, or tea?", "answers": "tea"}\r[]\r',
        b'[\n {"Question": "Caf\\u00e9, or tea?", "answer": "tea"}\n]',
        '\ufeffquestion,answer\r\n"Café, or tea?",tea\r\n,\r\n'.encode(),
        "Our quiz\n\nID;Question ;Answer\n1;Café, or tea?;tea\n".encode("cp1252"),
        "question\tanswers\nCafé, or tea?\ttea\n".encode("utf-16"),
    ],
)
def test_files_as_people_save_them(tmp_path, data):
    (tmp_path / "q").write_bytes(data)
    assert read_rows(tmp_path / "q", COLUMNS) == [{"question": "Café, or tea?", "answers": "tea"}]


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("question,answer\nA, or b?,a\n", "line 2 has more cells"),
        ("question,answer\n,a\n", 'line 2 has no "question"'),
        ('{"question": "A?"}', 'line 1 has no "answers"'),
        ("A?,a\n", "no header row"),
        ('{"question": "A?", "answer": "a"}\n{"question"\n', "not valid JSON"),
        ("question,answer\n", "no rows"),
        ('question,answer\n"A?,a\nB?,b\n', "line 2 opens a quote"),
        ('question,answer\nA?,"a\n"B?",b\n', "line 2 opens a quote"),
        ("question,answer,answer\nA?,a,\n", 'two columns named "answer"'),
        ("PK\x03\x04", "save it as CSV"),
        ('{\n"questions": []\n}', "one object a line"),
        ('{"question": "A?", "answers": {"text": ["a"]}}', "plain text"),
    ],
)
def test_a_doubtful_file_is_refused_by_cause(tmp_path, text, named):
    (tmp_path / "q.csv").write_text(text)
    with pytest.raises(CagError, match=named):
        read_rows(tmp_path / "q.csv", COLUMNS)


@pytest.mark.parametrize("header", ["", "Question\n"])
def test_a_plain_list_keeps_its_questions_whole(tmp_path, header):
    questions = ["[VPN] Is it 1,200, or more?", '"Core hours" means what?', "A question, please"]
    (tmp_path / "q.txt").write_text(header + "\n\n".join(questions))
    assert read_questions(tmp_path / "q.txt") == questions


def test_a_sheet_saved_as_text_is_a_table(tmp_path):
    (tmp_path / "q.txt").write_text('Question\tAsked\r\n"A,\nor b?"\t3\r\n', "utf-16")
    assert read_questions(tmp_path / "q.txt") == ["A,\nor b?"]


@pytest.mark.parametrize("text", ["question,answer\nA?,\n", '{"question": "A?", "answers": []}'])
def test_a_question_may_have_no_answer(tmp_path, text):
    (tmp_path / "q").write_text(text)
    assert read_rows(tmp_path / "q", COLUMNS) == [{"question": "A?", "answers": []}]
