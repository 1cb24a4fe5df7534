"""Times, parents and labels; what selects by them; and tags that move on a condition."""

import datetime
import json
import os
import shutil
import time

import harness
import remote_case
import servers
from capture_case import Restored
from harness import ID_PREFIX, KIB, LAYERFS, PAGE, noise, patched, tree_state
from reference_reader import xxh3

BASE = noise(256 * KIB)
DAY = 86400


class Labelled(harness.Case):
    def make(self, tag, *labels, parent=None, seed=1):
        """Children overwrite the same pages, so that their layers show no descent."""
        data = patched(BASE, {0: noise(16 * PAGE, seed)}) if parent else BASE
        return self.import_bytes(data, tag, *(f"--label={label}" for label in labels),
                                 *(("--parent", parent) if parent else ()))

    def tags(self, *selector):
        rows = self.json("ls", *selector)["snapshots"]
        tags = sorted(tag for row in rows for tag in row["tags"])
        self.assertEqual(self.layerfs("ls", "--tags", *selector).stdout.split(), tags)
        return tags

    def fails(self, code, *arguments, status=1, **options):
        error = self.json(*arguments, status=status, **options)["error"]
        self.assertEqual(error["code"], code, error)
        return error["message"]

    def age(self, snapshot, seconds):
        """Rewrites its records as layers/records/provenance.h has them."""
        for path in (self.store / "provenance").glob(snapshot + "*"):
            lines = [line.split(" ") for line in path.read_text().splitlines()[:-1]]
            text = "".join(f"{kind} {int(value) - seconds * 10**6}\n"
                           if kind in ("created", "tagged") else f"{kind} {value}\n"
                           for kind, value in lines)
            path.write_text(f"{text}check {xxh3(text.encode()):016x}\n")


class Records(Labelled):
    def test_time_parent_and_labels_are_outside_the_id(self):
        start = time.time()
        base, child = self.make("base"), self.make("child", "tenant=a", "x=y=z", parent="base")
        rows = {row["tags"][0]: row for row in self.json("ls")["snapshots"]}
        for row in rows["child"], self.json("show", "child"), self.json("show", child):
            self.assertEqual((row["parent"], row["labels"]),
                             (ID_PREFIX + base, {"tenant": "a", "x": "y=z"}))
            created = datetime.datetime.fromisoformat(row["created"]).timestamp()
            self.assertTrue(start <= created <= time.time())
        self.assertEqual((rows["base"]["parent"], rows["base"]["labels"]), (None, {}))
        self.assertEqual(self.make("again", parent="base"), child)
        self.assertEqual(self.json("show", "again")["created"], rows["child"]["created"])
        self.assertRegex(self.layerfs("ls").stdout, r"\nchild .*  tenant=a x=y=z\n")
        self.assertRegex(self.layerfs("show", "child").stdout,
                         rf"labels: +tenant=a x=y=z\ncreated: 2.*Z\nparent: +{ID_PREFIX}{base}\n")

    def test_two_tenants_who_reach_one_id_keep_their_labels(self):
        self.assertEqual(self.make("a", "tenant=a"), self.make("b", "tenant=b"))
        self.layerfs("tag", "a", "plain")
        by_tag = self.json("ls")["snapshots"][0]["by_tag"]
        for tag, labels in ("a", {"tenant": "a"}), ("b", {"tenant": "b"}), ("plain", {}):
            self.assertEqual((self.json("show", tag)["labels"], by_tag[tag]["labels"]),
                             (labels, labels))
        self.assertEqual(self.json("ls", "--label=tenant=b")["snapshots"][0]["labels"],
                         {"tenant": "b"})
        self.assertEqual(self.json("rm", "--label", "tenant=a"), {"removed": ["a"]})
        self.layerfs("tag", "b", "a")
        self.assertEqual((self.tags("--label=tenant=a"), self.tags("--label=tenant=b")), ([], ["b"]))

    def test_labels_add_up_on_a_tag_and_stay_behind_when_it_moves(self):
        self.make("base")
        first = self.make("vm", "tenant=a", "step=1", parent="base")
        self.layerfs("tag", "vm", "vm", "--label=step=2", "--label=keep=")
        labels = {"tenant": "a", "step": "2", "keep": ""}
        self.assertEqual(self.json("show", "vm")["labels"], labels)
        self.layerfs("flatten", "vm", "vm")
        flat = self.json("show", "vm")
        self.assertEqual((flat["labels"], flat["parent"]), (labels, ID_PREFIX + first))
        self.layerfs("tag", "base", "vm")
        self.assertEqual([row["tags"] for row in self.json("ls", "--label=step=2")["snapshots"]],
                         [[], []])
        self.layerfs("tag", first, "vm")
        self.assertEqual(self.json("show", "vm")["labels"], {})

    def test_gc_clears_the_labels_that_moved_tags_left_on_a_base(self):
        self.make("base")
        self.layerfs("tag", "base", "vm", "--label=tenant=a")
        self.make("vm", "tenant=a", parent="base")
        self.layerfs("gc")
        self.assertEqual(self.tags("--label=tenant=a"), ["vm"])
        self.assertEqual(sum("tenant" in path.read_text()
                             for path in (self.store / "provenance").iterdir()), 1)

    def test_labels_hold_any_bytes_and_steer_nothing(self):
        odd = {"a b": 'x\ny="\\%41 \x1b[2J\u202e\x9b', "é": "値" * 341}
        labels = [f"{key}={value}" for key, value in odd.items()] + [os.fsdecode(b"raw=\xff")]
        self.make("odd", *labels)
        self.assertEqual(self.json("show", "odd")["labels"], {**odd, "raw": "\\xff"})
        for label in labels:
            self.assertEqual(self.tags("--label", label), ["odd"])
        for line in "ls", "show odd", "ls --json":
            self.assertNotRegex(self.layerfs(*line.split()).stdout, "[\x1b\u202e\x9b]|\ny=")

    def test_a_tenants_mount_shows_no_label(self):
        self.make("a", "tenant=a")
        self.make("b", "tenant=hidden")
        shown = [path for path in self.mount("--only", "a").rglob("*") if path.is_file()]
        self.assertIn("MANIFEST", [path.name for path in shown])
        for path in shown:
            self.assertNotIn(b"hidden", path.read_bytes(), path)

    def test_limits(self):
        self.make("full", *(f"{n:0255}={'%' * 1024}" for n in range(64)))
        self.assertEqual(len(self.json("show", "full")["labels"]), 64)
        self.assertIn("at most 64", self.fails("invalid", "tag", "full", "full", "--label=a=b"))
        for labels in (["k" * 256 + "=v"], ["k=" + "v" * 1025], ["=v"], ["k"], ["k=1", "k=2"],
                       [f"{n}=v" for n in range(65)]):
            self.fails("usage", "tag", "full", "new", *(f"--label={x}" for x in labels), status=2)

    def test_damage_is_found_selects_nothing_and_is_mended(self):
        self.make("base", "tenant=a")
        for path in (self.store / "provenance").iterdir():
            harness.flip_byte(path, 30)
        report = self.json("verify", status=3)
        self.assertEqual([found["object"] for found in report["damage"]], ["provenance"] * 2)
        self.assertEqual(self.json("rm", "--older-than=0s", message="damaged")["removed"], [])
        self.make("base", "tenant=a")
        self.layerfs("verify")

    def drawn(self, *selector):
        lines = self.layerfs("ls", "--tree", *selector, env={"LC_ALL": "C"}).stdout.splitlines()
        return [line[lines[0].index("SNAPSHOTS"):] for line in lines[1:]]

    def test_tree_draws_descent_also_past_what_is_gone(self):
        self.make("base")
        for seed, (tag, parent) in enumerate(
                (("a", "base"), ("b", "a"), ("c", "b"), ("d", "c"), ("side", "a")), 1):
            self.make(tag, f"odd={seed % 2}", parent=parent, seed=seed)
        self.assertEqual(self.drawn(), ["* base", "* a", "|-* side", "* b", "* c", "`-* d"])
        self.assertEqual(self.drawn("--label=odd=1"),
                         ["o", "* a", "|-o", "| * c", "`-* side"])
        self.layerfs("rm", "b", "c")
        self.layerfs("gc")
        self.assertEqual(self.drawn(), ["* base", "* a", "|-o", "| * d", "`-* side"])

    def test_without_records_the_tree_goes_by_layers(self):
        self.make("base")
        self.make("a", parent="base")
        self.make("b", parent="a", seed=2)
        shutil.rmtree(self.store / "provenance")
        self.assertEqual(self.drawn(), ["* base", "|-* a", "`-* b"])

    def test_tree_survives_a_circle(self):
        self.make("base")
        self.import_bytes(BASE, "child", "--parent=base", f"--add=state={self.file('s', b'1')}")
        self.layerfs("rm", "base")
        self.layerfs("gc")
        self.import_bytes(BASE, "base", "--parent=child")
        self.assertEqual(sorted(line.split()[-1] for line in self.drawn()), ["base", "child"])

    def test_a_store_of_the_first_release_has_none(self):
        shutil.copytree(harness.SOURCE / "tests/golden/format-1/store", self.store)
        tags = self.tags()
        for row in self.json("ls")["snapshots"]:
            self.assertEqual((row["created"], row["parent"], row["labels"]), (None, None, {}))
        self.assertEqual(self.json("rm", "--older-than=0s")["removed"], [])
        self.layerfs("tag", tags[0], tags[0], "--label=a=b")
        self.assertEqual((self.tags("--label=a=b"), self.json("show", tags[0])["created"]),
                         (tags[:1], None))
        self.layerfs("verify")

    def test_root_leaves_an_older_store_to_its_owner(self):
        harness.need_root()
        self.make("base")
        shutil.rmtree(self.store / "provenance")
        self.command("chown", "-R", "1234:1234", self.store)
        self.layerfs("ls")
        self.assertEqual((self.store / "provenance").stat().st_uid, 1234)


class Selecting(Labelled):
    def setUp(self):
        super().setUp()
        self.age(self.make("base"), 30 * DAY)
        self.age(self.make("a-old", "tenant=a", parent="base", seed=1), 3 * DAY)
        self.make("a-new", "tenant=a", "kind=x", parent="a-old", seed=2)
        self.age(self.make("b-old", "tenant=b", parent="base", seed=3), 3 * DAY)

    def test_all_conditions_must_hold(self):
        self.layerfs("tag", "base", "young")
        for selector, tags in (("--label tenant=a", "a-new a-old"), ("--label tenant=", ""),
                               ("--label tenant=a --label kind=x", "a-new"),
                               ("--label tenant=a --label tenant=b", ""),
                               ("--older-than 2d", "a-old b-old base"),
                               ("--older-than 2d25h", "base"), ("--older-than 4.5w", ""),
                               ("--older-than 1m --label tenant=a", "a-old")):
            self.assertEqual(self.tags(*selector.split()), tags.split(), selector)
        self.assertEqual(self.json("rm", "--older-than=1m", "--label=tenant=a")["removed"], ["a-old"])
        self.assertEqual(self.tags(), ["a-new", "b-old", "base", "young"])

    def test_making_it_again_renews_a_tag(self):
        self.make("a-old", parent="base", seed=1)
        self.assertEqual(self.tags("--older-than=1d"), ["b-old", "base"])

    def test_a_bad_selector_removes_nothing(self):
        before = tree_state(self.store)
        for words in ([], ["--label", ""], ["--label"], ["--label", "tenant"], ["--label", "=a"],
                      ["--lable=tenant=a"], ["--lab=tenant=a"], ["--label=tenant=a", "base"],
                      ["--label=tenant=a", "--older-than"], ["--label", "tenant", "a"],
                      ["--older-than=1d", "--older-than=1s"],
                      *(["--older-than", age] for age in ("", "7", "-1d", "1M", "1y", "d", "1e3s", "1,5d",
                                                          "1mo", "1d ", "9" * 30 + "s", "9" * 400 + "d"))):
            self.fails("usage", "rm", *words, status=2)
        for label in "tenant=", "tenant=*", "Tenant=a", "tenant=a,kind=x", "--older-than=1s":
            self.assertEqual(self.json("rm", "--label", label)["removed"], [])
        self.assertEqual(tree_state(self.store), before)

    def size(self):
        return sum(path.stat().st_size for path in self.store.glob("*/*"))

    def test_du_of_a_label_is_what_rm_and_gc_free(self):
        self.make("a-new", "tenant=a", parent="a-new", seed=4)
        self.layerfs("tag", "b-old", "a-too", "--label=tenant=a")
        report, before = self.json("du", "--label=tenant=a"), self.size()
        self.assertEqual((report["snapshots"], report["held_bytes"]), (4, 0))
        self.assertAlmostEqual(report["bytes"], before, delta=before / 100)
        self.assertAlmostEqual(report["own_bytes"], 3 * 16 * PAGE, delta=2 * PAGE)
        self.layerfs("rm", "--label=tenant=a")
        self.assertEqual(self.json("gc")["bytes"], report["own_bytes"])
        self.assertAlmostEqual(before - self.size(), report["own_bytes"], delta=before / 250)

    def test_du_of_names(self):
        snapshot = self.json("show", "b-old")
        self.layerfs("tag", "b-old", "alias")
        self.assertEqual([self.json("du", *names)["own_bytes"] for names in
                          (["b-old"], ["b-old", "alias/"], [snapshot["id"]])],
                         [0, snapshot["own_bytes"], snapshot["own_bytes"]])
        whole = self.json("du")
        self.assertEqual(whole["own_bytes"], whole["bytes"])
        self.assertEqual(self.json("du", "base", "alias", "b-old", "--label=tenant=a"), whole)
        self.fails("not_found", "du", "base", "absent")

    def test_du_counts_apart_what_is_in_use_and_the_store_is_a_metric(self):
        free, mountpoint = self.json("du", "--label=tenant=b"), self.mount()
        with open(mountpoint / "tags/b-old/memory", "rb"):
            held = self.json("du", "--label=tenant=b")
            self.assertEqual((held["own_bytes"], held["held_bytes"]), (0, free["own_bytes"]))
            self.layerfs("tag", "base", "b-old")
            self.assertEqual(self.json("gc")["bytes"], 0)
            self.assertGreaterEqual(self.json("du", "--label=tenant=b")["held_bytes"], free["own_bytes"])
        self.assertIn(f'\nlayerfs_store_bytes{{mount="{mountpoint}",store="{self.store}"}} '
                      f'{self.size()}\n', self.layerfs("status", "--prometheus", mountpoint).stdout)


class Conditions(Labelled):
    def test_a_tag_moves_only_if_it_is_as_expected(self):
        base, child = self.make("base"), self.make("child", parent="base")
        self.layerfs("push", "child", "./remote:v1")
        source = self.file("new", noise(PAGE))
        for command in (("tag", "child"), ("import", source), ("flatten", "child"),
                        ("pull", "./remote:v1")):
            before = tree_state(self.store)
            for tag, expected in ("base", "none"), ("base", child), ("absent", base):
                self.fails("conflict", *command, tag, "--if-tag", expected, "--label=a=b")
            self.fails("usage", *command, "base", "--if-tag", base[:12], status=2)
            self.assertEqual(tree_state(self.store), before)
            self.layerfs(*command, "new", "--if-tag=none")
            self.layerfs("tag", "base", "new")
            self.layerfs(*command, "new", "--if-tag", ID_PREFIX + base)
            self.assertNotEqual(self.json("show", "new")["id"], ID_PREFIX + base)
            self.layerfs("rm", "new")

    def test_of_16_racing_moves_one_wins(self):
        expected = "none"
        for turn in range(3):
            racers = [self.spawn(LAYERFS, "--json", "import", "-", "head", "--if-tag", expected,
                                 f"--label=racer={n}", stdin=-1) for n in range(16)]
            # Once it reads, each has seen the tag as it expects it.
            for n, racer in enumerate(racers):
                racer.stdin.write(noise(128 * KIB, 16 * turn + n))
                racer.stdin.flush()
            for racer in racers:
                racer.stdin.close()
            results = [json.loads(racer.stdout.read()) for racer in racers]
            (winner,) = (n for n, result in enumerate(results) if "id" in result)
            self.assertEqual([result["error"]["code"] for result in results if "error" in result],
                             ["conflict"] * 15)
            head, expected = self.json("show", "head"), results[winner]["id"]
            self.assertEqual((head["id"], head["labels"]), (expected, {"racer": str(winner)}))
        self.assertEqual(len(self.json("ls")["snapshots"]), 3)

    def test_racing_labels_all_arrive(self):
        self.make("base")
        racers = [self.spawn(LAYERFS, "tag", "base", "base", f"--label={n}=v") for n in range(16)]
        self.assertEqual([racer.wait() for racer in racers], [0] * 16)
        self.assertEqual(len(self.json("show", "base")["labels"]), 16)


class Failures(Labelled):
    def test_every_command_fails_with_one_object(self):
        self.make("base")
        lines = self.layerfs("--help").stdout.splitlines()
        commands = [line.split()[0] for line in lines if line[:2] == "  " and line[2].isalpha()]
        self.assertGreater(len(commands), 20)
        for command in [*commands, "unknown"]:
            done = self.layerfs(command, "--bogus", "--json", status=2)
            error = json.loads(done.stdout)["error"]
            self.assertEqual(error["code"], "usage")
            self.assertIn(f"layerfs: {error['message']}\n", done.stderr)
        self.fails("usage", status=2)
        self.assertEqual(self.layerfs("ls", "--bogus", "--", "--json", status=2).stdout, "")

    def test_codes(self):
        base = self.make("base")
        self.layerfs("push", "base", "./remote:v1")
        for line in ("show absent", "rm absent", "import absent x", "pull ./remote:v2 x",
                     f"pull ./remote@{ID_PREFIX}{'1' * 64} x", "id absent"):
            self.assertTrue(self.fails("not_found", *line.split()))
        self.fails("damaged", "pull", f"./remote:v1@{ID_PREFIX}{'1' * 64}", "x", status=3)
        port = servers.free_ports(1)[0]
        self.fails("unreachable", "pull", f"http://127.0.0.1:{port}/s:v1", "x", "--timeout=1",
                   env=servers.client_environment(self.dir))
        harness.flip_byte(next((self.store / "layers").iterdir()), PAGE)
        report = self.json("verify", status=3)
        self.assertEqual((report["ok"], report["error"]["code"], report["damage"][0]["hurts"][0]["id"]),
                         (False, "damaged", ID_PREFIX + base))

    def test_full_and_read_only_disks(self):
        harness.need_root()
        self.store.mkdir()
        self.command("mount", "-t", "tmpfs", "-o", "size=128k", "none", self.store)
        self.addCleanup(self.command, "umount", self.store)
        self.fails("no_space", "import", self.file("large", BASE), "x")
        self.command("mount", "-o", "remount,ro", self.store)
        self.fails("denied", "import", "large", "x")

    def test_a_signal(self):
        running = self.spawn(LAYERFS, "--json", "import", "-", "x", stdin=-1)
        running.stdin.write(BASE)
        running.stdin.flush()
        running.terminate()
        self.assertEqual(json.loads(running.stdout.read())["error"]["code"], "interrupted")


class Captures(Restored):
    def test_capture_and_park(self):
        ram, parent = self.map(), self.parent
        for command, expected in ("capture", "none"), ("park", None):
            self.vmm.write(ram, command.encode())
            line = (command, "--pid", self.vmm.pid, "vm", "--label", f"by={command}", "--if-tag")
            self.assertEqual(self.json(*line, self.parent, status=1)["error"]["code"], "conflict")
            made = self.snapshot(*line, expected or parent)
            shown = self.json("show", "vm")
            self.assertEqual((shown["parent"], shown["labels"]), (ID_PREFIX + parent, {"by": command}))
            parent = made


class Clones(Labelled):
    def test_a_clone_is_captured_with_labels_and_holds_its_snapshot(self):
        base = self.import_bytes(BASE, "base", "--as=disks/root", "--label=tenant=a")
        self.layerfs("clone", "base", "vm")
        self.fails("conflict", "capture", "--clone=vm", "base", "--if-tag=none")
        usage = self.json("du", "--label=tenant=a")
        self.assertEqual((usage["own_bytes"], usage["held_bytes"]), (0, usage["bytes"]))
        self.layerfs("capture", "--clone=vm", "base", "--if-tag", base, "--label=step=1")
        self.assertEqual(self.tags("--label=step=1"), ["base"])
        self.fails("usage", "rm", "--clone", "--label=tenant=a", status=2)


class Remotes(remote_case.RemoteCase):
    def carries(self, place, read_from=None):
        self.make(BASE)
        child = patched(BASE, {0: b"x"})
        for tenant in "ab":
            made = self.make(child, tenant, "--parent=base", f"--label=tenant={tenant} \n")
            self.push(tenant, f"{place}:of-{tenant}")
        self.push("base", f"{place}:base")
        for tag, remote, flags in (("a", ":of-a", []), ("b", ":of-b", ["--lazy"]),
                                   ("base", ":base", []), ("b", f"@{ID_PREFIX}{made}", [])):
            self.layerfs("pull", f"{read_from or place}{remote}", tag, *flags)
            got, sent = (self.json("show", tag, "--store", store) for store in (self.store, self.origin))
            for key in "created", "parent", "labels":
                self.assertEqual(got[key], sent[key])
        self.assertEqual(self.json("ls", "--label=tenant=a \n")["snapshots"][0]["tags"], ["a"])
        gone = self.json("pull", f"{read_from or place}@{ID_PREFIX}{'1' * 64}", "x", status=1)
        self.assertEqual(gone["error"]["code"], "not_found")

    def test_directory(self):
        self.carries(self.dir / "remote")

    def test_registry(self):
        self.carries(f"oci://127.0.0.1:{self.registry().port}/vms")

    def test_web_server(self):
        (self.dir / "remote").mkdir()
        self.carries(self.dir / "remote", self.front(self.dir / "remote").url)

    def test_a_store_as_it_lies(self):
        self.make(BASE, "a", "--label=tenant=a")
        self.layerfs("tag", "a", "plain", "--store", self.origin)
        for tag, labels in ("a", {"tenant": "a"}), ("plain", {}):
            self.layerfs("pull", f"{self.origin}:{tag}", tag, "--label=host=1")
            shown = self.json("show", tag)
            self.assertEqual((shown["labels"], shown["created"]), (
                {**labels, "host": "1"}, self.json("show", tag, "--store", self.origin)["created"]))

    def test_damage_costs_the_labels_alone(self):
        self.make(BASE, "a", "--label=tenant=a")
        self.push("a", f"{self.dir}/remote:a")
        for path in (self.dir / "remote/provenance").iterdir():
            harness.flip_byte(path, 30)
        self.layerfs("pull", "./remote:a", "a", message="left out its time, parent and labels")
        self.assertEqual(self.json("show", "a")["labels"], {})


if __name__ == "__main__":
    harness.main()
