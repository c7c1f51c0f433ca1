"""`LLM`, with the options that it takes and the results that it returns."""
