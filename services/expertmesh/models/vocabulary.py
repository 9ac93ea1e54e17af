"""A packed model's tokeniser, as transformers configures it.

transformers adjusts a checkpoint's tokenizer.json by its tokeniser class, and imports torch to do so.
That is done once, at packing and in a process of its own; serving needs only the result.
"""

import subprocess
import sys
from pathlib import Path

import msgspec

from expertmesh.core.errors import ModelError, first_line

TOKENIZER, CHAT_FORMAT = "tokenizer.json", "chat.json"


class ChatFormat(msgspec.Struct):
    template: str | None
    special_tokens: dict[str, str]  # the template's variables, such as bos_token


def export_vocabulary(checkpoint: Path, folder: Path) -> None:
    command = [sys.executable, "-P", "-m", __name__, str(checkpoint), str(folder)]
    result = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, check=False)
    if result.returncode:
        cause = result.stderr.strip().rpartition("\n")[2]
        raise ModelError(f"cannot load the tokeniser in {checkpoint}: {cause}")


def _export(checkpoint: Path, folder: Path) -> None:
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(checkpoint, local_files_only=True, trust_remote_code=False)
    backend = tokenizer.backend_tokenizer
    backend.no_truncation()
    backend.no_padding()
    backend.save(str(folder / TOKENIZER), pretty=False)
    template = tokenizer.get_chat_template() if tokenizer.chat_template else None
    special = {name: token for name, token in tokenizer.special_tokens_map.items() if isinstance(token, str)}
    (folder / CHAT_FORMAT).write_bytes(msgspec.json.encode(ChatFormat(template, special)))


if __name__ == "__main__":
    try:
        _export(Path(sys.argv[1]), Path(sys.argv[2]))
    except Exception as error:
        sys.exit(first_line(error))
