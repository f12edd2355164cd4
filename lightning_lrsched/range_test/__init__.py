"""The range test: sweep the rate, try a few rates, restore everything and suggest one."""
