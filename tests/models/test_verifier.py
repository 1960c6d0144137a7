from cagserver.models.verifier import Verifier

RULES = ", ".join(f"room {number} opens at nine" for number in range(1, 56))


def test_a_claim_whose_end_is_not_read_is_not_entailed():
    premise = f"Dogs are banned, and {RULES}."
    short, long = "Dogs are banned.", f"{RULES}, and dogs are welcome."
    entailment, _ = Verifier().infer([(2 * premise, short), (premise, long)]).T
    assert entailment[0] > 0 > entailment[1]
