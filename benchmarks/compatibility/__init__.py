"""Runs `lorabay verify` with each adapter form against lorabay, llama.cpp and vLLM."""
