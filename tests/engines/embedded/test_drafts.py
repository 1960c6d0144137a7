from cagserver.engines.embedded.decoding.drafts import Drafter, NgramIndex, worthwhile_chance
from cagserver.engines.protocol import Prefix
from engines.embedded.toy_models import Steps, ask


def drafted(drafter, index, tokens, least=0.1):
    return [guess.token for guess in drafter.guess(index, tokens, least) if guess.chance >= least]


def test_a_draft_continues_the_longest_match():
    index = NgramIndex([9, 3, 50, 51, 1, 2, 3, 60, 61, 62, 8, 3, 70])
    assert drafted(Drafter(), index, [1, 2, 3])[:3] == [60, 61, 62]
    assert drafted(Drafter(), index, [99]) == []
    assert drafted(Drafter(), None, [4, 5, 6, 7, 4, 5])[:2] == [6, 7]


def test_drafting_stops_when_it_fails_and_resumes_when_it_would_work():
    drafter, index, tokens = Drafter(), NgramIndex(range(50)), [1, 2, 3]
    for outcome, drafts in ((99, False), (4, True)):
        for _ in range(100):
            drafter.learn(drafter.guess(index, tokens, 0.1), [outcome])
        assert bool(drafted(drafter, index, tokens)) == drafts


def test_a_fuller_batch_gets_shorter_drafts():
    index = NgramIndex(range(50))
    lengths = [len(drafted(Drafter(), index, [1, 2, 3], worthwhile_chance(n, 14))) for n in (1, 64)]
    assert lengths[0] > 2 and lengths[1] == 0


async def test_one_answer_is_never_drafted_from_another(start):
    engine = start()
    steps, counts = Steps(engine), []
    for _ in range(2):
        steps.spans.clear()
        await ask(engine, Prefix("a"), [1, 2, 3], 40)
        counts.append(len(steps.spans))
    assert counts[1] > 0.8 * counts[0]
