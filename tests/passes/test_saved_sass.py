"""A later run reads a sampled build's instructions from the cache."""

import tilelang

from tests.sampling.recorded import SYMBOL, recording
from tl_trace.passes import sass, saved_sass


def test_a_build_is_disassembled_once_unless_its_file_is_damaged(tmp_path, monkeypatch):
    code, asked, ahead = {SYMBOL: recording("gemm")[1]}, [], []
    monkeypatch.setenv("TILELANG_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(tilelang.env, "is_cache_enabled", lambda: True)
    monkeypatch.setattr(sass, "disassemble", lambda cubin: asked.append(cubin) or code)
    monkeypatch.setattr(sass, "read_ahead", ahead.extend)
    assert saved_sass.functions_in(b"a") == saved_sass.functions_in(b"a") == code and asked == [b"a"]
    saved_sass.read_ahead([b"a", b"b"])
    assert ahead == [b"b"]
    (file,) = tmp_path.rglob("*.sass")
    file.write_bytes(file.read_bytes()[:100])
    assert saved_sass.functions_in(b"a") == code and len(asked) == 2
