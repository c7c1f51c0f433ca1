"""`dspark serve`: OpenAI's protocol over the shared engine.

A request passes through `guard`, is parsed as `protocol` says, and becomes an `exchange`. That has `translation` turn
it into the engine's requests, and `replies` turn their deltas into JSON. Only `settings` can be imported without the
`serve` extra.
"""
