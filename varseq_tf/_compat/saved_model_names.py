"""What a `saved_model.pb` says about its folder, read without loading the model."""

from varseq_tf._compat.private import get


def signatures_and_assets(serialized: bytes) -> tuple[set[str], set[str]]:
    """The names of the signatures, and of the files in `assets/`. Both are empty if it is no SavedModel."""
    try:
        saved = get("tensorflow.core.protobuf.saved_model_pb2", "SavedModel").FromString(serialized)
    except get("google.protobuf.message", "DecodeError"):
        return set(), set()
    signatures = {name for graph in saved.meta_graphs for name in graph.signature_def}
    return signatures, {asset.filename for graph in saved.meta_graphs for asset in graph.asset_file_def}
