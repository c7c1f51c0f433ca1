"""From what users write to token ids: tokenizers, chat templates and prompt files."""
