"""Each of our additions to vLLM proves itself here, by what it does on the installed build."""
