from playwright.async_api import expect

expect.set_options(timeout=30_000)  # only a failing test waits this long
