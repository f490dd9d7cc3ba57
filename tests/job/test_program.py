"""A script's or a command's fingerprint follows what it runs, and not what it wrote or where it ran."""

import dataclasses
import shutil
import tempfile
from pathlib import Path

import pytest

from support.opt_ml import opt_ml
from support.scripts import write
from wellcar.job.code import local_modules, project_files
from wellcar.job.fingerprint import digest_code
from wellcar.journal.writer import Journal
from wellcar.staging.request import read_request
from wellcar.staging.resolve import resolve
from wellcar.storage.checkpoint_folder import job_store
from wellcar.storage.history import History

PROJECT = {
    "train.py": """
        import os, hydra, helper
        exec(open("configurator.py").read())
        sizes = open(f"sizes/{args.size}.yaml")
        record = "resolved.yaml"
        with open(record, "w"), open(os.path.join(args.folder, "args.yaml"), mode="w"): ...
        trainer.save_model("final")

        @hydra.main(config_path="knobs", config_name="main")
        def main(config): ...
    """,
    "helper.py": "",
    "configurator.py": "",
    "knobs/main.yaml": "defaults:\n  - model: small\n",
    "knobs/model/small.yaml": "_target_: nets.small.Net",
    "nets/small.py": "",
    "sizes/tiny.yaml": "",
    "own.yaml": "base: more.yaml",
    "more.yaml": "",
    "zero.json": "{}",
    "pkg/__init__.py": "",
    "pkg/main.py": "from . import net",
    "pkg/net.py": "import train",
    "pkg/registered.py": "",
    "scripts/run.sh": 'python "$ROOT"/train.py \\\n  --size tiny --cfg own.yaml --deepspeed=zero.json > log.txt',
}
FLAGS = "--size tiny --cfg own.yaml --deepspeed=zero.json --output_dir saves"
USED = [name for name in PROJECT if not name.startswith(("pkg", "scripts"))]
WRITTEN = [
    *("resolved.yaml", "exp/2026/args.yaml", "final/chat_template.jinja", "saves/modeling_net.py", "log.txt"),
    *("tuned/checkpoint-5/zero_to_fp32.py", "tuned/chat_template.jinja", "tuned/tokenizer_config.json"),
    *("outputs/a/.hydra/config.yaml", "multirun/a/multirun.yaml", "lightning_logs/version_0/config.yaml"),
]


@pytest.fixture
def stage(tmp_path, monkeypatch):
    monkeypatch.chdir(write(tmp_path / "project", PROJECT))
    return lambda words, **env: resolve(read_request(words.split(), env), Path(tempfile.mkdtemp(dir=tmp_path)))


@pytest.mark.parametrize(
    ("words", "also"),
    [
        (f"-- python train.py {FLAGS}", []),
        (f"-- torchrun -m --nproc_per_node 2 pkg.main {FLAGS}", ["pkg/net.py", "pkg/registered.py"]),
        ("-- bash scripts/run.sh", ["scripts/run.sh"]),
        (f"--source_dir . -- accelerate launch train.py {FLAGS}", ["pkg/registered.py"]),
        (f"--source_dir . --script train.py -- {FLAGS}", ["pkg/registered.py"]),
        (f"--script train.py -- {FLAGS}", []),
    ],
)
def test_it_follows_the_code_and_its_configuration_but_not_what_an_attempt_wrote(stage, words, also):
    seen = [stage(words).identity.fingerprint]
    write(Path.cwd(), dict.fromkeys(WRITTEN, "a: 1"))
    assert stage(words).identity.fingerprint == seen[0]
    for name in (*USED, *also):
        Path(name).write_text(Path(name).read_text() + f"\n# {name}")
        seen.append(stage(words).identity.fingerprint)
        assert seen[-1] != seen[-2], name
    assert stage(f"{words} --lr 1").identity.fingerprint != seen[-1]


def test_a_hydra_configuration_beside_the_script_counts_alone(stage):
    files = {
        "app.py": "@hydra.main(config_path='.', config_name='app')\ndef f(c): ...",
        "app.yaml": "defaults: [db: a]",
    }
    write(Path.cwd(), files | dict.fromkeys(["db/a.yaml", "net/b.yaml", "generated.yaml"], ""))
    used = stage("-- python app.py net=b").program.files
    assert used == {Path.cwd() / name for name in (*files, "db/a.yaml", "net/b.yaml")}


def test_a_command_is_the_same_job_on_another_machine(stage, tmp_path, monkeypatch):
    def on(machine, token="hf_abcdef123456", rest=""):
        here = shutil.copytree(tmp_path / "project", tmp_path / machine / "code", dirs_exist_ok=True)
        data, saves = write(tmp_path / machine / "data", {"rows.csv": "1"}), tmp_path / machine / "saves"
        monkeypatch.chdir(here)
        launcher = f"/{machine}/bin/torchrun --node_rank {len(machine)} --master-addr={machine}"
        words = f"-- {launcher} {here}/train.py --data {data}/rows.csv to={saves} --hf_token {token} {rest}"
        identity = stage(
            words, AZUREML_RUN_ID=machine, AZURE_ML_INPUT_D=str(data), AZURE_ML_OUTPUT_S=str(saves)
        ).identity
        assert token not in identity.to_json()
        return identity.fingerprint

    assert on("first") == on("second", token="hf_654321fedcba") != on("second", rest="lr=1")


def test_sagemakers_hosts_agree_though_the_script_reads_what_differs_between_them(stage, tmp_path):
    ml = tmp_path / "ml"
    write(Path.cwd(), {"t.py": f"open('{ml}/input/config/resourceconfig.json')"})
    seen = set()
    for host in "ab":
        env = opt_ml(ml, {}, {"train": {"S3DistributionType": "ShardedByS3Key"}}, hosts="ab", current=host)
        write(ml, {"input/data/train/rows.json": host})
        words = f"-- python t.py --rows {{train}}/rows.json --hosts {ml}/input/config/resourceconfig.json"
        seen.add(stage(words, **env).identity.fingerprint)
    assert len(seen) == 1


def test_a_scripts_loose_words_count(stage):
    words = ("--lr 1", "--lr 1 -b 8", "--lr 1 -b 9", "--lr 1 2")
    assert len({stage(f"--script train.py {typed}").identity.fingerprint for typed in words}) == len(words)


def test_a_script_that_was_stopped_under_the_earlier_rule_keeps_its_fingerprint(stage, tmp_path):
    write(Path.cwd(), dict.fromkeys(WRITTEN, "a: 1"))
    words = f"--source_dir . --script train.py --checkpoint_dir {tmp_path}/saved"
    job = stage(words)
    everything = {*project_files(job.settings, {}), *local_modules(Path.cwd() / "train.py")}
    earlier = dataclasses.replace(job.identity, code=digest_code(everything))
    assert earlier != job.identity
    journal = Journal(tmp_path / "journal.jsonl")
    for status, expected in (("killed", earlier), ("finished", job.identity)):
        journal.append("status", status=status)
        History(journal.path, job_store(f"{tmp_path}/saved", earlier, script=True)).save()
        assert stage(words).identity == expected
