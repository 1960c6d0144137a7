import shutil

import pytest


def needs(*names):
    """The path of a program that goes by one of these names. Without it, the test is skipped."""
    for name in names:
        if path := shutil.which(name):
            return path
    pytest.skip(f"{names[0]} is not installed")
