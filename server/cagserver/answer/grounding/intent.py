"""Tells a question from a message that asks for no facts."""

import re
from typing import Literal

from cagserver.prompt.question import Question
from cagserver.retrieval.languages import language_of
from cagserver.retrieval.stop_words import STOP_WORDS
from cagserver.retrieval.words import function_words, words

Intent = Literal["question", "small_talk", "overview", "rewrite", "task"]
"""An overview is of all the documents, and a rewrite of the last answer. A task is one that a
client sets by itself, such as a title for the chat."""


def _words(text: str) -> frozenset[str]:
    return frozenset(words(text))


_SOCIAL = _words("""
    hi hello hey hiya howdy greetings morning afternoon evening thanks thank thx ty cheers
    appreciate appreciated bye goodbye goodnight ok okay alright great perfect cool nice awesome
    excellent brilliant wonderful understood noted sorry helpful helps helped welcome lol
    hallo moin servus guten danke dank tschüss bonjour bonsoir salut merci revoir hola buenos buenas
    gracias adiós olá oi obrigado obrigada tchau ciao buongiorno buonasera grazie hoi bedankt
    hej hei tack tak takk cześć dziękuję dzięki merhaba teşekkürler привет здравствуйте спасибо
    привіт дякую مرحبا شكرا שלום תודה नमस्ते धन्यवाद 你好 您好 谢谢 再见 好的
    こんにちは ありがとうございます ありがとうございました 안녕하세요 감사합니다
""")
_COURTESY = _words("""
    good day night everyone everybody folks team guys bot assistant friend lot lots really much got
    see later soon help clear makes make sense needed need wanted know today doing going well fine
    answer info information quick reply exactly right yes yeah oh ah wow nothing goes kindly
    happy glad hope let anything question questions assist ask sure certainly
    useful answers answered explaining clarifying explanation
    vielen tag morgen abend hilft hilfe super gut alles klar geht beaucoup parfait ça va días tardes
    noches muchas perfecto muito bom dia mille
""")
_REWRITE = _words("""
    shorter shorten short brief briefly briefer concise concisely summarize summarise tldr tl simply
    simpler simplify plainer rephrase reword rewrite repeat bullet bullets formal formally casual
    friendlier politely translate sentence sentences words table list english german french spanish
    italian dutch portuguese polish russian chinese japanese kürzer einfacher zusammenfassen
    übersetze deutsch englisch court résume français corto breve resume español 简短 总结 翻译
""")
_OF_REWRITES = _words("""
    dr make say put give write keep format turn answer reply bit little one two three single less
    point points terms way version plain simple use using try long instead pls plus más favor 一点
""")
_ASKING = re.compile(
    r"\b(?:what(?! I )|which|who|when|where|why|how|wie|wer|wo|wann|warum|qué|cómo|comment)\b"
    r"|\b(?:is|are|do|does|did|may) (?:it|that|this|there|I|we|you|they)\b"
    r"|\b(?:can|could|will|should|must) I (?!get|have|see|ask)|(?:\A|[,.!] )(?:is|are) ",
    re.IGNORECASE,
)
_SOCIAL_PHRASE = re.compile(
    r"\b(?:how are you|how['’]?s it going|who are you|what can you do|are you there|what['’]?s up"
    r"|\A(?:good night|see you|got it|makes sense|sounds good|I see)|nice to meet you"
    r"|what I was looking for"
    r"|wie geht(?:['’]?s| es dir| es ihnen)|ça va|cómo estás?|qué tal)"
    r"\b(?: doing| today)*\s*\??",
    re.IGNORECASE,
)
_ABOUT_THE_CHAT = re.compile(
    r"\b(?:I|me|my|questions?|pleasure|your? (?:message|input|request)|ask(?=\W*\Z)|come back"
    r"|you(?:['’]\w+)? (?:\w+ )?(?:said|wrote|written|typed|sent|greet\w*))\b"
    r"|\A(?:have|enjoy|take care|(?:good|best of) luck|wishing|glad|happy|hope|thanks?|welcome)\b",
    re.IGNORECASE,
)
_LENGTH = re.compile(r"\b\d+ (?=words|sentence|bullet|point)")
_DOCUMENTS = r"(?:all |the |these |this |your |our )+(?:documents?|docs|files|handbook|folder)"
_OVERVIEW = re.compile(
    rf"(?:what(?: is|['’]s| are) (?:in {_DOCUMENTS}|{_DOCUMENTS} about)|summari[sz]e {_DOCUMENTS}"
    rf"|what (?:topics )?do(?:es)? {_DOCUMENTS} cover|what can I ask(?: you| about)*)\W*",
    re.IGNORECASE,
)
_CONVERSATION = (
    r"(?:conversation|dialogue|chat)(?: history| session| thread| transcript| messages| log)?"
    r"(?= ?[^\w -]| -| ?\Z| (?:an?|in|into|with|without|using|based|so|as|that|which|and|for|from"
    r"|to|of|is|about|between|below|above|provided|given|briefly|concisely|please)\b)"
)
"""As against "our chat policy"."""
_TITLE = (
    r"(?:generate|create|write|provide|give|suggest|come up with)(?: me)? an? [\w\s,'-]{0,50}?"
    rf"(?<!job )\btitle\b[^.?]{{0,120}}\b{_CONVERSATION}\b"
)
_ORDER = r"(?:\A|(?<=[.:\n,]) ?)(?:please )?"
"""Where an order can begin, as against "How do I give this chat a name?"."""
_TASK = re.compile(
    rf"\A### Task:(?:.*?</chat_history>|\s+You are an autocompletion)"
    rf"|{_ORDER}{_TITLE}|{_ORDER}(?:summari[sz]e|name|title|give) "
    rf"(?:this|our|the above|the following) {_CONVERSATION}\b",
    re.IGNORECASE | re.DOTALL,
)
_TITLES_ONLY = re.compile(rf"[^.]{{0,100}}\.?[^.]{{0,40}}\b{_TITLE}", re.IGNORECASE)
"""A system message that begins so. One that says it later is about other things too."""
_LONGEST_REMARK = 200
_READ_OF_EACH_END = 4000


def intent_of(question: Question) -> Intent:
    text = question.text.strip()
    system = [message.content for message in question.before if message.role == "system"]
    ends = f"{text[:_READ_OF_EACH_END]}\n{text[_READ_OF_EACH_END:][-_READ_OF_EACH_END:]}"
    if _TASK.search(ends) or any(map(_TITLES_ONLY.match, system[:1])):
        return "task"
    if not text or len(text) > _LONGEST_REMARK:
        return "question"
    if _OVERVIEW.fullmatch(text):
        return "overview"
    if is_small_talk(text):
        return "small_talk"
    has_answer = any(message.role == "assistant" for message in question.before)
    subjects = _subjects(_LENGTH.sub("", text))
    is_about_form = _REWRITE & {*words(text)} and not subjects - _REWRITE - _OF_REWRITES
    return "rewrite" if has_answer and is_about_form and not _ASKING.search(text) else "question"


def is_small_talk(text: str) -> bool:
    """Whether it only greets or thanks."""
    rest, phrases = _SOCIAL_PHRASE.subn("", text)
    found = frozenset(words(rest))
    is_asking = _ASKING.search(rest) or (re.search("[?？]", rest) and not found <= _SOCIAL)
    return bool(phrases or found & _SOCIAL or not found) and not is_asking and not _subjects(rest)


def leaves_small_talk(sentence: str, message: str) -> bool:
    """Whether part of the reply to it is about more than the chat. Only English can be told."""
    if "what can you do" in message.lower():  # whose reply lists the documents' topics
        return False
    is_english = language_of(sentence) == "en" and STOP_WORDS["English"] & {*words(sentence)}
    return (
        bool(is_english) and len(_subjects(sentence)) > 1 and not _ABOUT_THE_CHAT.search(sentence)
    )


def _subjects(text: str) -> frozenset[str]:
    found = words(text.lower().replace("of course", ""))
    # An acronym such as IT is a subject. People mix English into any language.
    grammar = function_words(text, found) | (STOP_WORDS["English"] - {"it"})
    return frozenset(found) - grammar - _SOCIAL - _COURTESY
