"""Replays recorded conversations against the present code of a bot."""
