"""Conditioning a policy on its task's sentence, through a frozen sentence encoder."""
