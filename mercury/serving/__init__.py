"""Serve one engine behind OpenAI's and Inception's HTTP API, or behind Triton Inference Server.

An HTTP request passes through these modules in order:

    app.py              the routes, and the checks of the key and of the body's size
    protocol.py         validates the body, and finds its prompts and decoding options
    completions.py      makes the call's requests, and later its response; so does decisions.py
    async_engine.py     queues the requests, and runs the engine on a thread of its own
    responses.py        sends the engine's updates to the client, whole or as a stream
    choices.py          the JSON of one reply

A "call" is one HTTP request. It becomes one engine `Request` for each reply that it asks for.
"""
