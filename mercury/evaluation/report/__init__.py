"""Evaluations side by side: tables, their formats, and plots."""
