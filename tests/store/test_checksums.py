"""Stored results and cache keys hold these checksums, so each must keep its published value."""

from bench.checksums import content_key, file_crc32, file_sha256, text_digest

SHA256_OF_ABC = "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad"


def test_checksums_have_their_known_values(tmp_path):
    (tmp_path / "abc").write_text("abc")
    (tmp_path / "digits").write_text("123456789")
    assert file_sha256(tmp_path / "abc") == SHA256_OF_ABC
    assert file_crc32(tmp_path / "digits") == 0xCBF43926
    assert text_digest(["a", "bc"]) == SHA256_OF_ABC[:16]
    assert content_key(1, {"b": None, "a": 2}) == text_digest(['[1, {"a": 2, "b": null}]'])
