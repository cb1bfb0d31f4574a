"""The KV events of vLLM and SGLang, which say what blocks an engine stores and removes.

`feed` follows a publisher through `subscriber`, `decode` reads its batches, and `index` keeps the blocks.
`mirror` weighs them against what Milepost would have guessed.
"""
