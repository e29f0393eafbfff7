"""The tokenizers that gRPC workers hand out, for a model that has none configured."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from io import BytesIO
from pathlib import Path
from tempfile import TemporaryDirectory
from zipfile import ZIP_DEFLATED, ZIP_STORED, BadZipFile, ZipFile

from xxhash import xxh3_64_hexdigest

from messages.config import WorkerSpec
from messages.fleet import ModelPools, Worker
from router.grpc.services import service_for
from router.http.client import HttpClient

_FILES = (
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"),
    *("chat_template.jinja", "chat_template.json"),
)
_MAX_FILE_BYTES = 128 * 2**20
_FETCH_SECS = 60.0


def by_tokenizer(pools: ModelPools) -> dict[str, list[Worker]]:
    """The gRPC workers that have answered. The commonest tokenizer is first, then the oldest."""
    having: dict[str, list[Worker]] = {}
    for target in sorted(pools.targets, key=lambda each: each.worker.id):
        if not target.rank and (tokens := target.worker.facts.tokens):
            having.setdefault(tokens.tokenizer, []).append(target.worker)
    return dict(sorted(having.items(), key=lambda each: -len(each[1])))


def checksum(archive: bytes) -> str:
    """Of the files that are read, whenever they were saved. Empty if it cannot be read."""
    try:
        with ZipFile(BytesIO(archive)) as files:
            sums = {each.filename: (each.CRC, each.file_size) for each in files.infolist()}
    except (BadZipFile, ValueError, NotImplementedError):
        return ""
    return xxh3_64_hexdigest(repr([sums.get(name) for name in _FILES]).encode())


async def fetch_archive(client: HttpClient, spec: WorkerSpec, framework: str) -> bytes:
    from router.grpc.services.questions import GrpcClient

    with closing(GrpcClient(client, spec, _FETCH_SECS)) as asking:
        return await asking.tokenizer_archive(service_for(framework))


@contextmanager
def unpacked(archive: bytes) -> Iterator[str]:
    """A folder. No path in the archive is followed: a few files are read, within a bound."""
    with ZipFile(BytesIO(archive)) as files, TemporaryDirectory() as folder:
        names = set(files.namelist()).intersection(_FILES)
        if "tokenizer.json" not in names:
            raise ValueError("its archive has no tokenizer.json")
        for name in names:
            if files.getinfo(name).compress_type not in (ZIP_STORED, ZIP_DEFLATED):
                raise ValueError(f"{name} is not deflated")  # others are read without a bound
            with files.open(name) as file:
                content = file.read(_MAX_FILE_BYTES + 1)
            if len(content) > _MAX_FILE_BYTES:
                raise ValueError(f"{name} is over {_MAX_FILE_BYTES} bytes")
            Path(folder, name).write_bytes(content)
        yield folder
