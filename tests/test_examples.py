"""The scripts in examples/ run, and learn."""

import os
import re

import pytest

from tests.helpers import ROOT, run_python


def test_the_demo(tmp_path):
    from tests.hf.models import tiny, transformers

    tokenizers = pytest.importorskip("tokenizers")
    words = {f"w{index}": index for index in range(101)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "w0"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(tmp_path)
    tiny().save_pretrained(tmp_path)
    (tmp_path / "text").write_text(" ".join(list(words)[:9] * 9), "utf-16")
    code = "import sys; from examples.finetune import main; sys.exit(main())"
    options = ["--model", tmp_path, "--text", tmp_path / "text"]
    options += ["--length", 16, "--lr", 0.02, "--steps", 20]
    output = run_python(code, *options).stdout
    losses = [float(loss) for loss in re.findall(r"^ +\d+ +[\d.]+ +([\d.]+)", output, re.MULTILINE)]
    assert float(re.search(r"fusestep agrees with stock: by (\S+)", output)[1]) < 1e-4
    assert "lean agrees with stock" in output
    assert len(losses) == 20
    assert losses[-1] < losses[0] / 2


@pytest.mark.skipif(os.name != "posix", reason="torchrun")
def test_the_torchrun_example_learns_and_resumes_on_fewer_ranks(tmp_path):
    def run(ranks):
        code = "from torch.distributed.run import main; main()"
        launcher = ["--nproc-per-node", ranks, "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
        launcher += ["--local-addr=127.0.0.1"]
        script = [ROOT / "examples" / "sharded.py", tmp_path, "--steps", 40]
        output = run_python(code, *launcher, *script, CUDA_VISIBLE_DEVICES="").stdout
        return {
            int(step): float(loss) for step, loss in re.findall(r"step +(\d+)  loss (\S+)", output)
        }

    first, second = run(2), run(1)
    assert (list(first), list(second)) == ([0, 20], [40, 60])
    assert second[40] < 0.7 * first[0]


@pytest.mark.slow
def test_the_average_of_bfloat16_weights_is_as_good_as_a_float32_one():
    output = run_python("from examples.average import main; main()").stdout
    wide, torchs, ours, _ = map(float, re.findall(r"held-out loss (\S+)", output))
    assert abs(ours - wide) < 0.01 < torchs - wide


def test_the_muon_example_learns():
    code = "from examples.pretrain import main; main()"
    output = run_python(code, "--steps", 36, "--no-compile").stdout
    losses = [float(loss) for loss in re.findall(r"held-out loss (\S+)", output)]
    assert len(losses) == 6
    assert losses == sorted(losses, reverse=True) and losses[-1] < 3
