"""Reading a model's reasoning, text and tool calls, and making the grammars that enforce them."""
