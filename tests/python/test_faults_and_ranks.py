"""heddle-finetune when it is killed, starved or run on several ranks."""

import json
import os
import random
import resource
import select
import signal
import socket
import subprocess
import time

import pytest
import torch
from safetensors.torch import load_file

from tiny_runs import CONFIGS

TINY = (
    CONFIGS / "bytes.yaml",
    "model.attention.embed_dim=32",
    "data.sequence_length=32",
    "train.batch_size=4",
    "train.steps=6",
    "train.log_every=3",
    "train.eval_batches=1",
    "train.device=cpu",
)
RANDOM = ("model.dropout=0.1", "model.attention.dropout=0.1", "train.deterministic=true")


@pytest.fixture(scope="module")
def prepared(build, tmp_path_factory):
    """The key that names the built-in text, which is prepared once for all tests."""
    environment = os.environ | {"XDG_CACHE_HOME": str(tmp_path_factory.mktemp("cache"))}
    command = [build / "heddle-finetune", *TINY, "--prepare-only"]
    return subprocess.check_output(command, env=environment, text=True).strip()


@pytest.fixture
def start(prepared, build, tmp_path, offline):
    """Starts the program itself, on one rank or several, so that a signal reaches it."""
    started = []

    def run(*arguments, ranks=1, of_last_rank=(), variables=None, **options):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        for rank in range(ranks):
            world = {"RANK": rank, "WORLD_SIZE": ranks, "LOCAL_RANK": 0, "MASTER_PORT": port, "NCCL_HOSTID": rank}
            environment = offline | {name: str(value) for name, value in (variables or world).items()}
            command = [
                build / "heddle-finetune",
                *TINY,
                prepared,
                *arguments,
                *(of_last_rank if rank == ranks - 1 else ()),
            ]
            pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "errors": "replace"}
            started.append(subprocess.Popen(command, cwd=tmp_path, env=environment, **pipes, **options))
        return started[-ranks:]

    yield run
    for process in started:
        process.kill()
        process.communicate()


def finish(processes, status=0):
    outputs = [process.communicate(timeout=200)[0] for process in processes]
    assert [process.returncode for process in processes] == [status] * len(processes), "\n".join(outputs)
    return outputs


def read_until(process, words):
    lines = []
    for line in process.stdout:
        if words in line:
            return
        lines.append(line)
    pytest.fail(f"it ended before it said '{words}': {lines}")


def results_of(run):
    lines = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    return [line[key] for line in lines for key in ("step", "loss", "gradient_norm")]


def assert_same_run(run, other):
    assert results_of(run) == results_of(other)
    for file in ("held_out.jsonl", "model/model.safetensors", "loss.svg"):
        assert (run / file).read_bytes() == (other / file).read_bytes(), file


def test_a_run_killed_at_random_moments_ends_as_an_unbroken_one(start, tmp_path, device):
    settings = (*RANDOM, f"train.device={device}", "train.steps=150", "train.checkpoint_every=2")
    finish(start(*settings, "train.output_dir=unbroken"))
    choose = random.Random(0)
    for lines in (["held out"], *(["step "] * choose.randint(1, 4) for _ in range(7))):
        [process] = start(*settings, "train.output_dir=broken é", "train.resume=true")
        for words in lines:
            read_until(process, words)
        time.sleep(choose.uniform(0, 0.05))
        process.kill()
        assert process.wait() == -signal.SIGKILL
    assert "Resuming from" in finish(start(*settings, "train.output_dir=broken é", "train.resume=true"))[0]
    assert_same_run(tmp_path / "broken é", tmp_path / "unbroken")
    left = sorted(file.name for file in (tmp_path / "broken é/checkpoints").iterdir())
    assert left == ["step-148.safetensors", "step-150.safetensors"]


@pytest.mark.parametrize(("number", "ranks"), [(signal.SIGINT, 1), (signal.SIGTERM, 2)])
def test_a_signal_to_one_rank_saves_and_ends_all(start, tmp_path, device, number, ranks):
    settings = (*RANDOM, f"train.device={device}", "train.steps=100")
    finish(start(*settings, "train.output_dir=unbroken", ranks=ranks))
    processes = start(*settings, ranks=ranks)
    read_until(processes[0], "step 3/")
    processes[-1].send_signal(number)
    assert "Stopped and saved at step" in finish(processes, status=128 + number)[0]
    finish(start(*settings, "train.resume=true", ranks=ranks))
    assert_same_run(tmp_path / "runs/bytes-1", tmp_path / "unbroken")
    if ranks > 1:
        states = load_file(tmp_path / "unbroken/checkpoints/step-100.safetensors")
        assert not torch.equal(states[f"random/0/{device}"][:16], states[f"random/1/{device}"][:16])


@pytest.mark.parametrize("number", [signal.SIGHUP, signal.SIGPIPE, signal.SIGUSR1], ids=lambda number: number.name)
def test_a_closed_terminal_or_pipe_saves_the_run(start, tmp_path, number):
    [process] = start("train.steps=1e6", preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL))
    read_until(process, "step 3/")
    if number == signal.SIGPIPE:
        process.stdout.close()
        process.stdout = None
    else:
        process.send_signal(number)
    assert process.wait(timeout=100) == 128 + number
    last = results_of(tmp_path / "runs/bytes-1")[-3]
    assert (tmp_path / f"runs/bytes-1/checkpoints/step-{last}.safetensors").exists()


def test_a_run_under_nohup_outlives_its_terminal(start):
    [process] = start("train.steps=60", preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_IGN))
    read_until(process, "step 3/")
    process.send_signal(signal.SIGHUP)
    assert "Saved to" in finish([process])[0]


@pytest.mark.parametrize("starter", ["program", "script"])
def test_a_signal_while_preparing_ends_python_too(build, tmp_path, offline, starter):
    os.mkfifo(tmp_path / "slow.txt")
    first = build / "heddle-finetune" if starter == "program" else CONFIGS.parent / "scripts/finetune"
    with subprocess.Popen([first, *TINY, "data.path=slow.txt"], cwd=tmp_path, env=offline) as process:
        # Opening the pipe waits for Python to read it, and polling it waits for its last reader to end.
        with (tmp_path / "slow.txt").open("w") as pipe:
            process.terminate()
            poller = select.poll()
            poller.register(pipe, select.POLLERR)
            assert poller.poll(20_000)
        assert process.wait() == -signal.SIGTERM


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["model.layers=1e9"], "model.layers: must be positive, and at most 4096"),
        (["model.vocab_size=1e9"], "model.vocab_size: must be positive, and at most 16777216"),
        (["train.batch_size=1e9"], "train.batch_size: must be at most 1048576"),
        (["train.accumulation_steps=1e9"], "train.accumulation_steps: must be at most 1048576"),
        (["model.attention.embed_dim=1e6"], "GB; lower model.attention.embed_dim"),
        (["train.batch_size=1e6", "model.vocab_size=1e6"], "GB; lower train.batch_size"),
    ],
)
def test_a_size_past_a_limit_is_refused_by_its_key(program, settings, message):
    assert message in program(*TINY, *settings, status=1)


def test_out_of_memory_says_what_to_lower(start):
    def limit_memory():
        resource.setrlimit(resource.RLIMIT_DATA, (1_500_000_000, 1_500_000_000))

    # The MLP's activations of this batch take 1.6 GB.
    large = ("train.batch_size=250", "model.mlp_width=100000", "data.sequence_length=16", "train.steps=0")
    assert "out of memory; lower train.batch_size" in finish(start(*large, preexec_fn=limit_memory), 1)[0]


def test_no_fault_costs_the_last_good_checkpoint(start, tmp_path):
    finish(start("train.output_dir=run", "train.checkpoint_every=3"))
    files = {file: file.read_bytes() for file in (tmp_path / "run/checkpoints").iterdir()}
    more = ("train.output_dir=run", "train.resume=true", "train.steps=12")

    def fill_the_disk():
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))

    assert "cannot write run/checkpoints/step-12.safetensors" in finish(start(*more, preexec_fn=fill_the_disk), 1)[0]
    [output] = finish(start(*more, "train.learning_rate=1e30"), 1)
    assert "train.learning_rate has changed" in output and "nothing after step 6 is saved" in output
    assert "already holds a run" in finish(start("train.output_dir=run"), 1)[0]
    assert {file: file.read_bytes() for file in (tmp_path / "run/checkpoints").iterdir()} == files

    latest = tmp_path / "run/checkpoints/step-6.safetensors"
    latest.write_bytes(files[latest][:200_000] + bytes(4096) + files[latest][204_096:])
    [output] = finish(start(*more), 1)
    assert "step-6.safetensors: it is damaged" in output and "resume from run/checkpoints/step-3" in output
    latest.unlink()
    finish(start(*more))
    assert results_of(tmp_path / "run")[::3] == [*range(1, 13)]


def test_two_runs_cannot_share_a_folder(start):
    [first] = start("train.output_dir=run", "train.steps=1e6")
    read_until(first, "step ")
    assert "is in use" in finish(start("train.output_dir=run", "train.resume=true"), 1)[0]


@pytest.mark.parametrize("dead", [0, 1])
def test_a_dead_rank_ends_the_other_with_a_message(start, device, dead):
    processes = start(f"train.device={device}", "train.steps=1e6", ranks=2)
    read_until(processes[0], "step ")
    processes.pop(dead).kill()
    assert f"rank {1 - dead} stops, since rank {dead}" in finish(processes, status=1)[0]


def test_an_error_on_one_rank_ends_the_other(start, tmp_path):
    (tmp_path / "run/model").mkdir(parents=True)
    first, second = finish(start("train.output_dir=run", ranks=2), status=1)
    assert "already holds a run" in first and "rank 1 stops, since rank 0" in second


SPARSE = "model.sparse={pattern: {type: bigbird, num_sliding_window_blocks: 1, different_layout_per_head: true}}"


@pytest.mark.parametrize(
    ("ranks", "settings"),
    [
        (2, ["train.batch_size=2"]),
        (2, ["train.batch_size=1", "train.accumulation_steps=2", "train.activation_checkpointing=true"]),
        (2, ["train.batch_size=1", "train.accumulation_steps=2", "train.shard_optimizer=true"]),
        (4, ["train.batch_size=1", "train.shard_optimizer=true", "train.activation_checkpointing=true"]),
        (2, ["train.context_parallel=true"]),
        (2, ["train.context_parallel=true", "train.context_split=ring", "train.shard_optimizer=true"]),
        (3, ["train.context_parallel=true", "data.sequence_length=30", "model.attention.window_left=12"]),
        (2, ["train.context_parallel=true", "train.activation_checkpointing=true", "data.sequence_length=128", SPARSE]),
    ],
)
def test_a_batch_cut_in_any_way_gives_the_same_steps(start, tmp_path, device, ranks, settings):
    if device == "cuda" and ranks > 2:  # Each process takes seconds to start there, and two run the same code.
        ranks, settings = 2, [setting.replace("batch_size=1", "batch_size=2") for setting in settings]
    common = (f"train.device={device}", "train.precision=float32", "train.freeze=[positions, '*.bias']")
    model = [setting for setting in settings if not setting.startswith("train.")]
    finish(start(*common, *model, "train.output_dir=whole"))
    outputs = finish(start(*common, *settings, "train.output_dir=cut", ranks=ranks))
    assert results_of(tmp_path / "cut") == pytest.approx(results_of(tmp_path / "whole"), rel=1e-4)
    assert "step" not in outputs[1]
    assert not load_file(tmp_path / "cut/model/model.safetensors")["transformer.ln_f.bias"].any()


@pytest.mark.parametrize("shards", ["false", "true"])
def test_ranks_in_float8_take_the_steps_of_one(start, tmp_path, device, shards):
    if device == "cuda" and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("does not apply: this card has no FP8")
    common = [f"train.device={device}", "train.precision=float8", "train.steps=3", "model.layers=1"]
    size = 4
    if device == "cuda":  # Smaller layers would stay in bfloat16.
        common, size = [*common, "model.attention.embed_dim=1024"], 128
    finish(start(*common, f"train.batch_size={size}", "train.output_dir=whole"))
    cut = (f"train.batch_size={size // 2}", f"train.shard_optimizer={shards}", "train.output_dir=cut")
    finish(start(*common, *cut, ranks=2))
    assert results_of(tmp_path / "cut")[1::3] == pytest.approx(results_of(tmp_path / "whole")[1::3], rel=1e-2)


def test_a_killed_sharded_run_resumes_on_any_number_of_ranks(start, tmp_path, device):
    common = (f"train.device={device}", "train.steps=60", "train.checkpoint_every=3", "train.shard_optimizer=true")
    finish(start(*common, "train.batch_size=6", "train.output_dir=whole"))
    sizes = (2, 1, 2) if device == "cuda" else (2, 3, 1)
    for turn, ranks in enumerate(sizes):
        resuming = (f"train.batch_size={6 // ranks}", "train.output_dir=cut", "train.resume=true")
        processes = start(*common, *resuming, ranks=ranks)
        if turn < 2:
            for _ in range(2):
                read_until(processes[0], "tokens/s")
            for process in processes:
                process.kill()
            assert [process.wait() for process in processes] == [-signal.SIGKILL] * ranks
    assert "Resuming from" in finish(processes)[0]
    # On a GPU the sharded model's embeddings are rounded to bfloat16 too.
    losses, expected = (results_of(tmp_path / run)[1::3] for run in ("cut", "whole"))
    assert losses == pytest.approx(expected, rel=1e-2 if device == "cuda" else 1e-4)
    saved, trained = (
        load_file(tmp_path / "cut" / file) for file in ("model/model.safetensors", "checkpoints/step-60.safetensors")
    )
    assert torch.equal(saved["transformer.wte.weight"], trained["model/tokens.weight"])


@pytest.mark.parametrize("setting", ["train.learning_rate=0.5", "train.steps=7", "model.dropout=0.25"])
def test_ranks_whose_configs_differ_are_refused_by_the_key(start, setting):
    key, value = setting.split("=")
    output = "".join(finish(start(ranks=2, of_last_rank=[setting]), status=1))
    assert f"{key} must be the same on every rank" in output and f"rank 1 has {value}" in output


def test_ranks_whose_data_differs_are_refused(start, tmp_path):
    (tmp_path / "text.txt").write_text("warp and weft\n" * 200)
    (tmp_path / "stale.txt").write_text("weft and warp\n" * 200)
    ranks = start("data.prepared=null", "data.path=text.txt", ranks=2, of_last_rank=["data.path=stale.txt"])
    assert "must have the same data, but rank 1's" in "".join(finish(ranks, status=1))


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        (["model.attention.score=2 * s"], "but model.attention.score is set"),
        (
            ["model.family=qwen3_5_text", "model.attention.type=FusedAttention", "model.attention.num_kv_heads=1"],
            "train.context_parallel is not implemented for recurrent layers",
        ),
    ],
)
def test_context_parallelism_refuses_what_it_lacks_before_it_writes(start, tmp_path, settings, cause):
    ranks = start("train.context_parallel=true", *settings, "train.output_dir=run", ranks=2)
    assert cause in "".join(finish(ranks, status=1))
    assert not any(tmp_path.glob("run/*"))


def test_ranks_meet_though_their_launchers_count_restarts_differently(start):
    processes = []
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    for rank in range(2):
        world = {"RANK": rank, "WORLD_SIZE": 2, "MASTER_PORT": port, "TORCHELASTIC_RESTART_COUNT": rank}
        processes += start(variables=world)
    assert "Saved to" in finish(processes)[0]


def test_ranks_prepare_their_data_themselves(start, tmp_path):
    (tmp_path / "text.txt").write_text("warp and weft\n" * 200)
    finish(start("data.prepared=null", "data.path=text.txt", ranks=2))
    assert len([*(tmp_path / "cache/heddle/prepared").glob("*/tokens.bin")]) == 1


def test_the_script_starts_ranks_through_torchrun(finetune, tmp_path):
    pytest.importorskip("skimage")
    common = (
        CONFIGS / "autoencoder.yaml",
        "data.image_size=32",
        "data.crop_size=16",
        "train.steps=4",
        "train.device=cpu",
    )
    finetune(*common, "train.output_dir=one")
    done = finetune(
        *common, "--gpus", "2", "train.batch_size=4", "train.activation_checkpointing=true", "train.output_dir=two"
    )
    assert done.stdout.count("held out, after") == 1
    assert results_of(tmp_path / "two") == pytest.approx(results_of(tmp_path / "one"), rel=1e-4)


def test_float16_skips_the_steps_that_overflow_and_learns(start, tmp_path, device):
    # A GPU writes the weights' gradients in float32, so there it takes fewer tokens to make a gradient overflow.
    tokens = ("train.batch_size=1", f"data.sequence_length={1 if device == 'cuda' else 4}")
    finish(start(f"train.device={device}", "train.precision=float16", "train.steps=60", *tokens))
    saved = load_file(tmp_path / "runs/bytes-1/checkpoints/step-60.safetensors")
    skipped = results_of(tmp_path / "runs/bytes-1")[2::3].count(None)
    assert skipped > 0 and saved["scaler/factor"] == 65536 / 2**skipped
    assert saved["optimizer/norm.weight/step"] == 60 - skipped
    before, after = (json.loads(line)["loss"] for line in (tmp_path / "runs/bytes-1/held_out.jsonl").open())
    assert after < before
