"""Graders: from a text and a reference to a verdict. None of them knows a task."""
