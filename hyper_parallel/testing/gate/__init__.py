"""The diff-coverage gate behind `hyper-parallel gate`. `run.py` shows its steps in order."""
