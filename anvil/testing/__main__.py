"""The fake llama.cpp as a process: `python -m anvil.testing --port 8080 --model NAME`."""

import signal
from typing import Any

import click

from anvil.testing.llamacpp import FakeLlama, Reply
from anvil.testing.llamacpp.fake import DEFAULT_TEXT


@click.command()
@click.option("--port", default=0, help="Default: a free port. The URL is printed.")
@click.option("--model", default="fake", show_default=True)
@click.option("--context", default=131072, show_default=True)
@click.option("--slots", default=4, show_default=True)
@click.option("--api-key")
@click.option(
    "--engine", type=click.Choice(["llama.cpp", "vllm", "sglang", "ollama"]), default="llama.cpp"
)
@click.option("--text", default=DEFAULT_TEXT, help="The reply. {model} is replaced by --model.")
@click.option("--repeat", default=1, help="Repeat the text this many times.")
@click.option("--delay", default=0.0, help="Seconds before each token.")
@click.option("--load-seconds", default=0.0, help="Return 503 for this many seconds first.")
@click.option("--ignore-sigterm", is_flag=True, help="Ignore SIGTERM, like a hung engine.")
def main(
    text: str, repeat: int, delay: float, load_seconds: float, ignore_sigterm: bool, **settings: Any
) -> None:
    """Serve a fake llama.cpp on loopback."""
    reply = Reply(" ".join([text.replace("{model}", settings["model"])] * repeat), delay=delay)
    llama = FakeLlama(default=reply, loading=load_seconds > 0, remember=False, **settings).start()
    llama.reactor.callLater(load_seconds, setattr, llama, "loading", False)
    if ignore_sigterm:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
    click.echo(llama.url)
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    llama.reactor.run(installSignalHandlers=False)  # type: ignore[call-arg]


if __name__ == "__main__":
    main()
