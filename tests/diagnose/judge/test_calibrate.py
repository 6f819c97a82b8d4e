import pytest
import torch

from command_line import samebits
from diagnose_testing import PROMPTS, Engine
from samebits._diagnose.judge import calibrate as calibration
from samebits._diagnose.judge import faults
from samebits._diagnose.judge.calibrate import ENGINES, MockEngine
from samebits._diagnose.judge.oracle import Oracle
from samebits._hf.paths import Text
from samebits._hf.session import Session
from tiny_models import random_ids, tiny_model


def test_in_fp32_every_fault_is_caught_and_no_honest_path_accused(fp32, tmp_path):
    (tmp_path / "prompts.txt").write_text("\n".join(PROMPTS[:3]))
    result = samebits("calibrate", fp32.folder, "--prompts", tmp_path / "prompts.txt", "--json")
    assert result.status == 0 and len(result.json["outcomes"]) == 17
    for outcome in result.json["outcomes"]:
        wanted = "rounding" if outcome["honest"] else "fault"
        assert (outcome["verdicts"]["top5"], outcome["verdicts"]["logits"]) == (wanted, wanted), (
            outcome
        )
        assert outcome["verdicts"]["tokens"] != "rounding"
        assert not outcome["honest"] or outcome["drift"] < result.json["tolerances"]["atol"]


def test_the_table_says_what_could_not_be_planted(tmp_path):
    engine = Engine(tmp_path, "gpt2", "bf16", steps=1)
    (tmp_path / "prompts.txt").write_text(PROMPTS[0])
    options = "--dtype", "bf16", "--prompts", tmp_path / "prompts.txt"
    result = samebits("calibrate", engine.folder, *options)
    assert result.status == 0 and result.out.startswith("Of 8 planted faults")
    assert "Not run: low-precision RoPE" in result.words and "atol=" in result.words
    assert max(map(len, result.out.splitlines())) <= 100


def test_a_false_accusation_is_reported(fp32, monkeypatch):
    (broken,) = (trial for trial in ENGINES if trial.name == "wrong scale")
    monkeypatch.setattr(calibration, "ENGINES", (ENGINES[0], MockEngine("liar", True, broken.run)))
    result = calibration.calibrate(Oracle(fp32.source, fp32.model), [[3, 4, 5]], tokens=12)
    assert result.accused == ["liar"]


TEXT = Text(random_ids(5), random_ids(20, seed=1))


def test_one_pass_reproduces_a_cache_that_keeps_a_rejected_token():
    model, first = tiny_model("llama"), 5 + faults.FIRST_DRAFT_STEP - 1
    session, rows = Session(model), []
    for at, token in enumerate(TEXT.fed):
        if at == first:
            session.feed([[TEXT.fed[at // 2]]], [], 1, positions=[[at]])
        rows.append(session.feed([[token]], [], 1, positions=[[at]])[0, 0])
    planted = faults.rejected_token_kept(model, TEXT)
    torch.testing.assert_close(planted, torch.stack(rows[4:]), atol=1e-4, rtol=0)


@pytest.mark.parametrize("kind", ["llama", "qwen2", "mistral"])
def test_a_planted_mask_changes_nothing_before_its_step(kind):
    model = tiny_model(kind)
    honest = faults.unbroken(model, TEXT)
    window_edge = 19 if kind == "llama" else 1
    for fault, step in ((faults.tree_sibling_leak, 8), (faults.window_off_by_one, window_edge)):
        changed = (fault(model, TEXT) - honest).abs().amax(1) > 1e-4
        assert changed.tolist().index(True) == step
    faults.wrong_eps(model, TEXT), faults.wrong_scale(model, TEXT)
    assert torch.equal(faults.unbroken(model, TEXT), honest)
