"""The controller's half of the fake backend: it matches calls and explains those that cannot."""
