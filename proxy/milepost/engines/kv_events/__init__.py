"""The KV events of vLLM and SGLang, which say what blocks an engine stores and removes.

An event passes through these modules in order:

    subscriber  receives numbered batches over ZeroMQ, and asks for those that it missed
    feed        keeps a subscriber running, applies its batches in order, and counts the gaps
    decode      turns a batch's bytes into events
    merging     makes one event of those that carry on from each other
    index       holds the `blocks`, and finds how much of a prompt they cover
    mirror      weighs that figure against what Milepost would have guessed without events
"""
