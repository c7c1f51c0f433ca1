"""The formats of tool calls, one in each file, and the parts that they share."""
