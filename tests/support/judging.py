import re

from support.scripted import ScriptedEngine


def agreeing_engine():
    """It passes the trial as a judge, so no entailment model is loaded. It then backs any claim
    whose figures stand in the documents."""

    def judge(prompt):
        asked = re.split(r"or explanation\.|Answer:|Statement:", prompt)[-1]
        return -3 if re.search("late|café|runs|Peru|Yes, dogs|small talk", asked) else 3

    engine = ScriptedEngine()
    engine.judge = judge
    return engine
