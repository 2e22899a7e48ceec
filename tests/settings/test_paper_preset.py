from freqdiff.commands.fetch import Fetch
from freqdiff.settings.presets import from_preset


def test_the_paper_preset_scores_on_the_768_block_and_fetches_its_weights(tmp_path):
    assert from_preset("paper", {}).eval.describe_features() == "inception-fid-768 at 299 px"
    assert "weights-inception-2015-12-05" in Fetch(tmp_path, [], "paper", {}).plan()["downloads"]


def test_the_upgrade_step_gives_the_scoring_of_a_search_begun_with_the_earlier_extractor():
    scored = from_preset("paper", {"eval.extractor": "inception"}).scored()
    assert scored["eval"] == {
        "objective": "fid",
        "extractor": "inception",
        "decoder": None,
        "input_size": 299,
        "samples": 10_000,
        "references": 10_000,
        "sampler": "ddim",
        "steps": 250,
    }
