"""Adds up usage, both as responses report it and as `/usage` does."""

from collections import Counter

COUNTS = ("requests", "prompt_tokens", "cached_tokens", "completion_tokens")


def usage_of(body):
    """Returns what a response says that it cost, whichever API it is from."""
    if "details" in body:
        details = body["details"]
        sequences = [details, *details.get("best_of_sequences", [])]
        generated = sum(sequence["generated_tokens"] for sequence in sequences)
        return Counter(
            requests=1, prompt_tokens=details["prompt_tokens"], completion_tokens=generated
        )
    usage = body["usage"]
    if "cache_read_input_tokens" in usage:  # Anthropic's `input_tokens` leaves these out.
        cached = usage["cache_read_input_tokens"]
        usage = usage | {"input_tokens": usage["input_tokens"] + cached, "cached_tokens": cached}
    details = usage.get("prompt_tokens_details") or usage.get("input_tokens_details") or usage
    return Counter(
        requests=1,
        prompt_tokens=usage.get("prompt_tokens") or usage["input_tokens"],
        cached_tokens=details.get("cached_tokens", 0),
        completion_tokens=usage.get("completion_tokens", usage.get("output_tokens", 0)),
    )


def usage_rows(server, **query):
    response = server.http.get("/usage", params=query)
    assert response.status_code == 200, response.text
    return response.json()["usage"]


def billed(server, **labels):
    """Returns the sums of the rows of `/usage` that have these labels."""
    total = Counter()
    for row in usage_rows(server):
        if labels.items() <= row.items():
            total.update({count: row[count] for count in COUNTS})
    return total
