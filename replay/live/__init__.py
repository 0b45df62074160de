"""Updates a live message's previews while its text is streamed."""
