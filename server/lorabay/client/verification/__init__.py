"""Checks an adapter on any OpenAI-compatible server against PEFT, for `lorabay verify`.

1. `prompts` chooses and tokenises the prompts.
2. `completions` has the server continue them with the adapter. At each position of those
   continuations it also asks the server's base model, whose error shows the server's precision.
3. `reference` reads the same tokens with transformers, and then with PEFT.
4. `verdict` compares the four predictions at each position.

Nothing here uses lorabay's own models or adapter loading, so it can check lorabay too."""
