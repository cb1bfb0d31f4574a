"""A trained model, for an answer that a person can check."""

from tests.acceptance.test_sdks import openai_client


async def test_smollm2_answers_readably_and_resumes_its_conversation(llama, milepost_process):
    milepost = await milepost_process(await llama("smollm2", "-c", "2048"))
    messages, answers, prompt_tokens = [], [], []
    async with openai_client(milepost.url) as client:
        for question in ("What is the capital of France?", "What is the capital of Italy?"):
            messages.append({"role": "user", "content": question})
            completion = await client.chat.completions.create(
                model="tiny", messages=messages, max_tokens=12, temperature=0
            )
            prompt_tokens.append(completion.usage.prompt_tokens)
            answers.append(completion.choices[0].message.content)
            messages.append({"role": "assistant", "content": answers[-1]})
    print(*answers, sep="\n")
    assert "Paris" in answers[0]
    assert "Rome" in answers[1]
    assert completion.usage.prompt_tokens_details.cached_tokens >= prompt_tokens[0]
