"""Runs inside SGLang's scheduler processes, so it imports nothing that the server has not loaded already."""
