"""A bundle owns only what its record lists, and `clean` and `gc` take only what modelkiln wrote."""

import json
import os
import shutil
import threading

import pytest

import modelkiln
from modelkiln import KilnError
from modelkiln.runtime.bundles import Bundle
from modelkiln.store import bundle_folders, copies, digests
from support.ownership import UserFiles, assert_every_flipped_bit_shows, denoised, run_on_noise
from support.volumes import mounted
from support.workspace import BIN, ENGINE, Workspace, edit_json, files, manifest, new_cache, set_value

BOOKKEEPING = {".lock", ".modelkiln-bundle.json", "bundle.json.manifest.json"}


@pytest.fixture
def mine():
    user_files = UserFiles()
    yield user_files
    assert user_files.harmed() == []


@pytest.fixture
def project(tmp_path, pipeline):
    workspace = Workspace(tmp_path)
    workspace.settings(f"source = '{pipeline('ddpm')}'\nbackend = 'onnxruntime'\nout = 'served'\n")
    return workspace


@pytest.fixture
def bundle(project, build, compiled_here):
    return lambda **settings: build("bundle", **settings).folder


def unlisted(folder):
    return set(files(folder)) - set(manifest(folder / "bundle.json")["outputs"]) - BOOKKEEPING


def test_the_users_files_outlast_replacing_cleaning_and_bundling_again(project, bundle, pipeline, tmp_path, mine):
    served = mine.folder(tmp_path / "served", 0o700)
    mine.link(tmp_path / "link", served)
    bundle()
    names = {"models/loras/ink.safetensors", "upscaler/model.onnx", "unet/weights.pb.bak", "bundle.json.log"}
    names |= {".partial-download/half", "private/key"}
    mine.folder(served / "private", 0o700)
    for name in names:
        mine.file(served / name)
    mine.folder(served / "empty", 0o500)
    mine.link(served / "latest", "unet")
    for name in (".served.old", ".served.partial"):
        mine.file(tmp_path / name / "notes.txt")
    before = denoised(served)
    bundle(source=pipeline("ddpm", 1), engines_only=True, out="link")
    assert (unlisted(served), denoised(served) == before) == (names, False)
    project.run("clean", "bundle")
    assert set(files(served)) - BOOKKEEPING == names
    assert denoised(bundle()) == before


@pytest.mark.slow
def test_clean_leaves_a_backup_inside_a_bundle_and_the_folder_that_out_names(project, bundle, tmp_path, mine):
    served = mine.folder(tmp_path / "served", 0o700)
    bundle()
    project.run("clean", "bundle")
    assert list(served.iterdir()) == []
    mine.tree(shutil.copytree(bundle(), tmp_path / "backup").rename(served / "backup"))
    project.run("clean")
    assert {path.name for path in served.iterdir()} - BOOKKEEPING == {"backup"}


@pytest.mark.parametrize("name", [".lock", "bundle.json", "bundle.json.manifest.json"])
def test_a_folder_is_not_taken_over_for_one_files_name(project, bundle, tmp_path, mine, name):
    mine.file(tmp_path / "served" / name, content=b"{}")
    mine.file(tmp_path / "served" / "models" / "ink.safetensors")
    with pytest.raises(KilnError, match="holds other files than a bundle's"):
        bundle()
    project.run("clean", "bundle")
    assert files(tmp_path / "served") == [name, "models/ink.safetensors"]


@pytest.mark.parametrize("kind", ["file", "folder", "link"])
def test_what_lies_where_the_new_bundle_needs_a_file_is_refused(bundle, pipeline, tmp_path, mine, kind):
    before, path = denoised(served := bundle(engines_only=True)), tmp_path / "served" / "unet" / "weights.pb"
    if kind == "link":
        mine.link(path, mine.file(tmp_path / "elsewhere"))
    else:
        getattr(mine, kind)(path)
    with pytest.raises(KilnError, match=f"needs the place of {path}, .* that {kind}. Move it away"):
        bundle(source=pipeline("ddpm", 1))
    assert denoised(served) == before
    assert unlisted(served) <= {"unet/weights.pb"}


@pytest.mark.slow
def test_nothing_is_written_or_removed_through_a_link(project, bundle, pipeline, tmp_path, mine):
    before = denoised(served := bundle())
    mine.tree((served / "unet").rename(tmp_path / "moved"))
    mine.link(served / "unet", tmp_path / "moved")
    with pytest.raises(KilnError, match=r"served/unet, .* that link"):
        bundle(source=pipeline("ddpm", 1))
    assert denoised(served) == before
    assert "leaving served/unet/weights.pb" in project.run("clean", "bundle").out


def test_a_record_cannot_name_a_file_outside_its_folder(bundle, tmp_path, mine):
    served, outside = bundle(), mine.file(tmp_path / "outside")
    names, digest = ["../outside", str(outside)], digests.read_whole(outside)
    outputs = manifest(served / "bundle.json")["outputs"] | {name: {"size": 4, "digest": digest} for name in names}
    edit_json(served / "bundle.json.manifest.json", outputs=outputs)
    listed = json.loads((served / ".modelkiln-bundle.json").read_text())["files"]
    edit_json(served / ".modelkiln-bundle.json", files=listed | {name: [digest] for name in names})
    with pytest.raises(KilnError, match="not a whole bundle"):
        denoised(served)
    assert unlisted(bundle(engines_only=True)) == set()


def test_a_damaged_file_is_built_again_with_its_permissions_and_others_are_left_as_they_are(bundle, mine):
    config = (served := bundle()) / "unet" / "config.json"
    sound = config.read_bytes()
    config.write_text("{}")
    config.chmod(0o600)
    mine.keep(served / "unet" / "weights.pb")
    bundle()
    assert (config.read_bytes(), config.stat().st_mode & 0o777) == (sound, 0o600)


@pytest.mark.slow
def test_files_that_are_saved_during_the_replacement_stay(bundle, pipeline, tmp_path, monkeypatch, mine):
    def clone(source, copy, may_link=False, usual=copies.clone):
        usual(source, copy, may_link)
        if may_link and not mine.known:
            mine.file(served / "unet" / "notes.txt")
            mine.file(served / "unet" / "weights.pb")

    old = denoised(served := bundle(engines_only=True))
    monkeypatch.setattr(copies, "clone", clone)
    with pytest.raises(KilnError, match=r"needs the place of .*weights\.pb"):
        bundle(source=pipeline("ddpm", 1))
    assert (mine.harmed(), (new := denoised(served)) == old) == ([], False)
    mine.remove(served / "unet" / "weights.pb")
    bundle(source=pipeline("ddpm", 1))
    assert (denoised(served), unlisted(served)) == (new, {"unet/notes.txt"})


@pytest.mark.parametrize("has_links", [True, False], ids=["with hard links", "without"])
@pytest.mark.slow
def test_a_bundle_is_whole_at_every_moment_and_the_next_run_tidies_up(
    bundle, pipeline, tmp_path, monkeypatch, has_links
):
    def pausing(call):
        def paused(*arguments, **options):
            if f"{served}/" in str(arguments[0]) and looking.acquire(blocking=False):
                moments.append(shutil.copytree(served, tmp_path / "moments" / str(len(moments))))
                results.append(denoised(served))
                looking.release()
            return call(*arguments, **options)

        return paused

    def cannot_link(*_):
        raise PermissionError

    old = denoised(served := bundle(precision="fp16"))
    loaded = modelkiln.load("unet", bundle=served)
    moments, results, looking = [], [], threading.Lock()
    with monkeypatch.context() as patch:
        if not has_links:
            patch.setattr(os, "link", cannot_link)
        for name in ("replace", "unlink", "rmdir"):
            patch.setattr(os, name, pausing(getattr(os, name)))
        bundle(source=pipeline("ddpm", 1), engines_only=True)
    new = denoised(served)
    assert results == [old] * results.count(old) + [new] * results.count(new)
    assert min(results.count(old), results.count(new)) > 1
    assert run_on_noise(loaded) == old
    for moment, result in zip(moments, results, strict=True):
        bundle_folders.remove(cleaned := shutil.copytree(moment, tmp_path / "cleaned" / moment.name))
        assert list(cleaned.iterdir()) == []
        with bundle_folders.claimed(moment, print):
            pass
        assert (denoised(moment), unlisted(moment)) == (result, set())


@pytest.mark.slow
def test_a_reader_gets_one_bundle_or_the_other_while_builds_replace_it(project, bundle, pipeline):
    results = {denoised(served := bundle(source=pipeline("ddpm", seed), runtime_weights=True)) for seed in range(2)}
    seen = set()
    for seed in (0, 1, 0, 1):
        process = project.start("bundle", f"source={pipeline('ddpm', seed)}", "runtime_weights=true")
        while process.poll() is None:
            seen.add(denoised(served))
        assert project.finish(process).code == 0
    assert seen == results


@pytest.mark.slow
def test_a_reader_of_the_staged_bundle_starts_again_when_that_is_put_in_place(bundle, pipeline, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    def after_the_next_build(*arguments, usual=modelkiln.runtime.bundles.open_sizes):
        bundle(source=pipeline("ddpm", 1))
        return usual(*arguments)

    old = denoised(served := bundle())
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(bundle_folders, "_install_file", interrupt)
        bundle(source=pipeline("ddpm", 1))
    assert (new := denoised(served)) != old
    monkeypatch.setattr("modelkiln.runtime.bundles.open_sizes", after_the_next_build)
    assert (denoised(served), unlisted(served)) == (new, set())


@pytest.mark.slow
def test_a_build_with_nothing_else_to_do_removes_a_killed_builds_files(project, bundle):
    ((served := bundle()) / bundle_folders.STAGING / "unet").mkdir(parents=True)
    result = project.run("bundle")
    assert (result.ran, "interrupted" in result.out, "another build" in result.out) == (["bundle"], True, False)
    assert not (served / bundle_folders.STAGING).exists()


@pytest.mark.slow
@pytest.mark.mounts
def test_a_bundle_may_be_a_volume_and_have_volumes_inside(bundle, pipeline, tmp_path, mine):
    (served := tmp_path / "served").mkdir()
    with mounted("-t", "tmpfs", "tmpfs", served):
        old = denoised(bundle())
        shutil.rmtree(served / "unet")
        (served / "unet").mkdir()
        with mounted("-t", "tmpfs", "tmpfs", served / "unet"):
            notes = mine.file(served / "unet" / "notes.txt")
            bundle(source=pipeline("ddpm", 1))
            assert (denoised(served) == old, unlisted(served), mine.harmed()) == (False, {"unet/notes.txt"}, [])
            mine.remove(notes)


@pytest.mark.slow
def test_a_read_only_folder_blocks_only_a_bundle_that_must_write_in_it(project, bundle, mine):
    if os.geteuid() == 0:
        if not shutil.which("setpriv"):
            pytest.skip("permissions do not hold for root, and setpriv is not here")
        project.program = ["setpriv", "--bounding-set=-dac_override,-dac_read_search", BIN / "modelkiln"]
    served = bundle()
    mine.file(served / "archive" / "notes.txt")
    (served / "archive").chmod(0o555)
    mine.keep(served / "archive")
    for setting in ("engines_only=true", "engines_only=false"):
        assert project.run("bundle", setting).ran == ["bundle"]
    (served / "unet").chmod(0o555)
    assert "served/unet, which cannot be written" in project.refusal("bundle", "engines_only=true")
    assert (project.run("bundle").ran, unlisted(served)) == ([], {"archive/notes.txt"})
    assert "Change its permissions" in project.refusal("clean", "bundle")
    (served / "unet").chmod(0o755)


@pytest.mark.parametrize("out", ["artifacts/served", "artifacts/shipped/today"])
@pytest.mark.slow
def test_gc_does_not_take_a_bundle_for_a_model(project, bundle, mine, out):
    mine.tree(bundle(out=out, runtime_weights=True))
    assert "removed" not in project.run("gc", "--unnamed").out


@pytest.mark.slow
def test_gc_takes_only_its_own_of_an_unnamed_models_bundle(project, bundle, pipeline, tmp_path, mine):
    project.settings(f"source = '{pipeline('ddpm')}'\nbackend = 'onnxruntime'\n")
    bundle()
    old = (tmp_path / "artifacts" / "default").rename(tmp_path / "artifacts" / "old")
    mine.tree(shutil.copytree(old / "bundle", tmp_path / "backup").rename(old / "bundle" / "backup"))
    mine.file(old / "bundle" / "unet" / "notes.txt")
    project.run("gc", "--unnamed")
    left = {name for name in files(old) if not name.startswith("bundle/backup/")}
    assert left == {"bundle/unet/notes.txt", "bundle/.lock", "bundle/.modelkiln-bundle.json"}


@pytest.mark.slow
def test_copies_links_and_lookalikes_stay_among_the_artifacts_and_in_the_cache(kiln, tmp_path, mine):
    kiln.env["MODELKILN_CACHE_DIR"] = cache = new_cache(tmp_path / "cache")
    artifact = kiln.artifact("unet_fp16")
    mine.tree(shutil.copytree((artifact / ENGINE).parent, artifact / "onnxruntime-cpu.bak"))
    mine.link(artifact / "weights.pb", mine.keep((artifact / "weights.pb").rename(tmp_path / "weights.pb")))
    for folder in (artifact, artifact.parent, cache / "v1", entry := cache / "v1" / "graphs" / ("0" * 32)):
        mine.file(folder / ".partial-download" / "half")
        mine.file(folder / ".running-notes")
    mine.file(entry / "model_mine.onnx")
    mine.file(kiln.artifact("unet") / ".lock")
    set_value(kiln.unet, "conv_in.bias", 0.5)
    kiln.run("checkpoint:unet")
    kiln.run("gc", "--days", "0")
    assert not (artifact / ENGINE).exists()
    kiln.run("clean")
    assert not (artifact / "model.onnx").exists()


@pytest.mark.slow
def test_a_log_is_not_written_through_a_link(kiln, tmp_path, mine):
    (kiln.artifact("unet_fp16") / "weights.pb.log").symlink_to(mine.file(tmp_path / "notes.txt"))
    assert kiln.run("-a", "-s", "export:unet_fp16").ran == ["export:unet_fp16"]


def test_a_flipped_bit_in_a_files_name_is_refused(bundle):
    served = bundle(runtime_weights=True)
    assert_every_flipped_bit_shows(served, names_only=True)


@pytest.mark.slow
def test_any_flipped_bit_in_the_manifest_is_refused_or_changes_nothing(bundle):
    assert_every_flipped_bit_shows(bundle(runtime_weights=True), names_only=False)


def test_a_file_that_the_manifest_does_not_list_is_not_read(bundle, mine):
    mine.file((served := bundle()) / "unet" / "extra.json", content=b"{}")
    assert Bundle(served).json("unet/extra.json") is None
    with pytest.raises(KilnError, match=r"does not list unet/extra\.json"), Bundle(served).checked(["unet/extra.json"]):
        pass
