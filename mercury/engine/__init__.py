"""The generation loop and the rules that it applies."""
