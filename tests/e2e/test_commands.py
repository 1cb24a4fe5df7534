"""The commands that report on a store, copy out of it and maintain it."""

import mmap
import os
import re

import harness
from harness import ID_PREFIX, MIB, PAGE, flip_byte, noise, patched, prose, tree_state

BASE = prose(MIB) + bytes(2 * MIB) + prose(MIB + 123, 1)
WARM = patched(BASE, {2 * PAGE: noise(3 * PAGE), 9 * PAGE: bytes(PAGE)})
HOT = patched(WARM, {2 * MIB + 1: b"hot"})


class Family(harness.Case):
    """base, warm on base and hot on warm; other shares nothing with them."""

    def setUp(self):
        super().setUp()
        self.ids = {
            "base": self.import_bytes(BASE, "base"),
            "warm": self.import_bytes(WARM, "warm", "--parent", "base"),
            "hot": self.import_bytes(HOT, "hot", "--parent", "warm"),
            "other": self.import_bytes(noise(PAGE, 9), "other"),
        }

    def layers(self, snapshot):
        """The files of its memory's layers, bottom first."""
        return [self.store / "layers" / layer["id"].removeprefix(ID_PREFIX)
                for layer in self.json("show", snapshot)["files"][0]["layers"]]

    def listed(self):
        return {tag: row for row in self.json("ls")["snapshots"] for tag in row["tags"]}


class Reports(Family):
    def test_costs_are_the_sizes_of_the_files(self):
        bottom, middle, top = (layer.stat().st_size for layer in self.layers("hot"))
        listed = self.listed()
        for tag, own, shared in (("base", 0, bottom), ("warm", 0, bottom + middle),
                                 ("hot", top, bottom + middle)):
            own += sum((self.store / area / self.ids[tag]).stat().st_size
                       for area in ("snapshots", "provenance"))
            for row in (listed[tag], self.json("show", tag)):
                self.assertEqual((row["id"], row["size"], row["own_bytes"], row["shared_bytes"]),
                                 (ID_PREFIX + self.ids[tag], len(BASE), own, shared))

    def test_what_a_snapshot_costs_alone_is_what_gc_frees(self):
        alone = self.listed()["hot"]["own_bytes"]
        self.layerfs("rm", "hot")
        self.assertEqual(self.json("gc")["bytes"], alone)

    def test_ls_has_a_row_for_each_tag_then_the_untagged(self):
        self.layerfs("tag", "base", "alias")
        self.layerfs("rm", "other")
        rows = [line.split()[:5] for line in self.layerfs("ls").stdout.splitlines()[1:]]
        self.assertEqual(rows, [["alias", self.ids["base"], "4.0", "MiB", "1"],
                                ["base", self.ids["base"], "4.0", "MiB", "1"],
                                ["hot", self.ids["hot"], "4.0", "MiB", "3"],
                                ["warm", self.ids["warm"], "4.0", "MiB", "2"],
                                ["-", self.ids["other"], "4.0", "KiB", "1"]])
        self.assertEqual(self.layerfs("ls", "--tags").stdout, "alias\nbase\nhot\nwarm\n")

    def test_tree(self):
        self.import_bytes(WARM + b"longer", "hotter", "--parent", "warm")
        self.import_bytes(BASE + b"side", "side", "--parent", "base")
        self.import_bytes(patched(BASE + b"side", {0: b"x"}), "twig", "--parent", "side")
        self.import_bytes(b"", "empty")
        self.layerfs("rm", "side")
        self.layerfs("gc")
        lines = self.layerfs("ls", "--tree", env={"LC_ALL": "C"}).stdout.splitlines()
        column = lines[0].index("SNAPSHOTS")
        self.assertEqual([line[column:] for line in lines[1:]],
                         ["* base", "|-o", "| * twig", "* warm", "|-* hot", "`-* hotter", "",
                          "* other", "", "* empty"])
        self.assertEqual(lines[5].split()[0], self.layers("hot")[2].name)

    def test_show_counts_pages_by_kind(self):
        layer = self.json("show", "warm")["files"][0]["layers"][1]
        self.assertEqual([layer[key] for key in ("data_pages", "zero_pages", "snapshots")],
                         [3, 1, 2])
        self.assertRegex(self.layerfs("show", "warm").stdout,
                         rf"(?s)\A{ID_PREFIX}{self.ids['warm']}\n.*warm.*alone.*shared.*"
                         rf"{self.layers('warm')[1].name} +12.0 KiB +4.0 KiB +0 B ")

    def test_diff(self):
        self.assertEqual(self.layerfs("diff", "hot", "base").stdout,
                         f"8192 12288 memory\n36864 4096 memory\n{2 * MIB} 4096 memory\n")
        self.import_bytes(HOT, "unrelated")
        self.assertEqual(self.layerfs("diff", "hot", "unrelated").stdout, "")

    def test_diff_counts_what_only_one_has(self):
        self.import_bytes(BASE + bytes(PAGE), "long", f"--add=state={self.file('state', b'abc')}")
        self.assertEqual(self.json("diff", "base", "long")["files"], [
            {"name": "memory", "only_in": None, "bytes": PAGE,
             "ranges": [{"offset": len(BASE), "length": PAGE}]},
            {"name": "state", "only_in": "long", "bytes": 3,
             "ranges": [{"offset": 0, "length": 3}]}])

    def test_diff_reads_no_page(self):
        expected = self.layerfs("diff", "base", "warm").stdout
        flip_byte(self.layers("warm")[1], PAGE)
        self.layerfs("verify", "warm", status=3)
        self.assertEqual(self.layerfs("diff", "base", "warm").stdout, expected)

    def test_id_of_a_manifest_is_its_snapshot(self):
        manifest = self.store / "snapshots" / self.ids["base"]
        done = self.layerfs("id", "absent", manifest, "-", input=manifest.read_bytes(), status=1,
                            message="absent: No such file")
        self.assertEqual(done.stdout, "".join(f"{ID_PREFIX}{self.ids['base']}  {name}\n"
                                              for name in (manifest, "-")))

    def test_reading_and_failing_change_nothing(self):
        self.layerfs("rm", "other")
        before = tree_state(self.store)
        for line in ("ls", "ls --tree", "show hot", "verify", "diff base hot", "gc --dry-run",
                     "export hot out"):
            self.layerfs(*line.split())
        for line in ("rm base absent", "tag absent base", "flatten hot base --onto absent",
                     "compress absent none", "export hot/absent x", f"rm {self.ids['base']}"):
            self.layerfs(*line.split(), status=1, message="absent|takes tags")
        self.assertEqual(tree_state(self.store), before)


class Records(Family):
    def new_key(self, name):
        """Returns the line of the public key's PEM."""
        openssl = harness.need_program("openssl")
        self.command(openssl, "genpkey", "-algorithm", "ed25519", "-out", name)
        self.command(openssl, "pkey", "-in", name, "-pubout", "-out", f"{name}.pub")
        return (self.dir / f"{name}.pub").read_text().splitlines()[1]

    def test_signatures_add_up_and_show_as_in_the_pem_files(self):
        keys = [self.new_key(name) for name in ("a", "b")]
        for name in ("a", "b", "a"):
            self.layerfs("sign", "warm", "--key", name)
        self.assertCountEqual(self.json("show", self.ids["warm"])["signed_by"], keys)
        self.assertIn(f"signed:  {keys[0]}\n", self.layerfs("show", "warm").stdout)
        self.assertEqual(self.json("show", "hot")["signed_by"], [])

        [record] = (self.store / "signatures").iterdir()
        flip_byte(record, -5)
        self.assertEqual(len(self.json("show", "warm", message="does not hold")["signed_by"]), 1)

    def assert_record_is_damaged(self, kind):
        [damage] = self.json("verify", status=3)["damage"]
        self.assertEqual((damage["object"], damage["name"], damage["hurts"][0]["tags"]),
                         (kind, self.ids["other"], ["other"]))

    def test_verify_notices_a_damaged_signature_and_sign_repairs_it(self):
        self.new_key("a")
        self.layerfs("sign", "other", "--key", "a")
        [record] = (self.store / "signatures").iterdir()
        good = record.read_bytes()
        flipped = [patched(good, {at: bytes([good[at] ^ 1])}) for at in (0, 6, 7, 20, 72, 99, 201)]
        for bad in (*flipped, good[:-1], b""):
            record.write_bytes(bad)
            self.assert_record_is_damaged("signature")
        self.layerfs("verify", "warm")
        self.layerfs("sign", "other", "--key", "a")
        record.write_bytes(record.read_bytes() + b"later-algorithm 00 00\n")
        self.layerfs("verify")

    def test_verify_notices_a_damaged_image_tree_and_import_repairs_it(self):
        self.import_bytes(noise(PAGE, 9), "other", "--image")
        twin = self.import_bytes(noise(PAGE, 10), "twin", "--image")
        record = self.store / "images" / self.ids["other"]
        good = record.read_bytes()
        flipped = [patched(good, {at: bytes([good[at] ^ 1])}) for at in (0, 8, 12, 16, 48)]
        for bad in (*flipped, good[:-1], good + b"x", record.with_name(twin).read_bytes()):
            record.write_bytes(bad)
            self.assert_record_is_damaged("image")
        self.layerfs("verify", "twin")
        self.import_bytes(noise(PAGE, 9), "other", "--image")
        self.layerfs("verify")

        flip_byte(self.layers("other")[0], -1)
        self.assertEqual([damage["object"] for damage in self.json("verify", status=3)["damage"]],
                         ["layer"])

    def test_sign_refuses_what_is_no_private_key(self):
        self.new_key("a")
        self.layerfs("sign", "warm", status=2, message="--key FILE")
        self.layerfs("sign", "warm", "--key", "a.pub", status=1, message="a.pub.*public")

    def test_working_set_shows_where_it_was_recorded_and_above(self):
        with self.mounted("--record") as mnt, open(mnt / "tags/warm/memory", "rb") as file:
            with mmap.mmap(file.fileno(), 0, mmap.MAP_PRIVATE, mmap.PROT_READ) as memory:
                self.assertEqual(memory[:MIB:50 * PAGE], WARM[:MIB:50 * PAGE])
        self.assertIsNone(self.json("show", "base")["files"][0]["working_set"])
        self.assertRegex(self.layerfs("show", "warm").stdout,
                         r"working set: 6 pages \(24.0 KiB\), .* on disk\n")
        inherited = self.json("show", "hot")["files"][0]["working_set"]
        self.assertEqual((inherited["pages"], inherited["inherited"]), (6, True))

    def test_image_is_the_id_of_the_flat_bytes(self):
        self.assertIsNone(self.json("show", "warm")["files"][0]["image"])
        self.assertEqual(self.import_bytes(WARM, "warm", "--parent", "base", "--image"),
                         self.ids["warm"])
        flat = self.layerfs("id", "-", input=WARM).stdout.split()[0]
        self.assertIn(f"image: {flat}\n", self.layerfs("show", "warm").stdout)
        self.snapshot("flatten", "warm", "flat")
        self.assertIn(f"image: {flat}\n", self.layerfs("show", "flat").stdout)

        self.file("tree/a/b", b"b")
        self.file("tree/c", b"")
        self.snapshot("import", "tree", "tree", "--image")
        self.assertEqual([file["image"] for file in self.json("show", "tree")["files"]],
                         [file["id"] for file in self.json("id", "tree/a/b", "tree/c")["files"]])


class Export(Family):
    def test_directory_comes_back_whole_and_sparse(self):
        self.file("in/memory", BASE)
        self.file("in/deep/er/config.json", b"{}")
        (self.dir / "in/empty").mkdir()
        self.snapshot("import", "in", "tree")
        self.layerfs("export", "tree/", "out/")
        self.assertEqual(tree_state(self.dir / "out"), tree_state(self.dir / "in"))
        self.assertLess((self.dir / "out/memory").stat().st_blocks * 512, 3 * MIB)
        self.layerfs("export", "base", "out", status=1, message="out.*empty")
        self.layerfs("export", "tree", "-", status=2, message="one file")

    def test_one_file(self):
        target = self.file("out/memory", noise(5 * MIB))
        for source, destination, data in (("hot/memory", target, HOT), ("warm/memory", "out", WARM),
                                          ("base//memory/", "out/", BASE)):
            self.layerfs("export", source, destination)
            self.assert_same_bytes(target.read_bytes(), data)
        self.assert_same_bytes(self.layerfs("export", "hot", "-", binary=True).stdout, HOT)

    def test_standard_output_that_appends(self):
        target = self.file("log", b"before")
        with open(target, "ab") as file:
            self.layerfs("export", "hot/memory", "-", stdout=file)
        self.assert_same_bytes(target.read_bytes(), b"before" + HOT)

    def test_damage_spares_the_destination(self):
        target = self.file("out/fd/memory", b"precious")
        flip_byte(self.layers("warm")[1], PAGE)
        self.layerfs("export", "warm/memory", target, status=3, message="layer")
        self.assertEqual((os.listdir(target.parent), target.read_bytes()),
                         (["memory"], b"precious"))


class LazilyPulled(Family):
    """From here on the store has only what a lazy pull brings."""

    def setUp(self):
        super().setUp()
        self.layerfs("push", "hot", "./remote:hot")
        self.env["LAYERFS_STORE"] = str(self.dir / "lazy")
        self.snapshot("pull", "--lazy", "./remote:hot", "hot")

    def test_commands_fetch_what_they_need(self):
        self.assertIn("  lazy\n", self.layerfs("show", "hot").stdout)
        self.import_bytes(BASE, "back", "--parent", "hot")
        self.assertEqual(len(self.json("diff", "back", "hot")["files"][0]["ranges"]), 3)
        self.assertEqual(self.snapshot("flatten", "back", "flat"), self.ids["base"])
        self.layerfs("compress", "hot", "none")
        self.assert_same_bytes(self.exported("hot"), HOT)

    def test_gc_evicts_down_to_a_size(self):
        self.assert_same_bytes(self.exported("hot"), HOT)
        for size in ("1G", "1.5 MiB", "2048kb", "3000000"):
            self.assertEqual(self.json("gc", "--keep-fetched", size)["evicted"]["bytes"], 0)
        for size in ("lots", "-1", "1X", "1e3", "1,5G", "9000000P"):
            self.layerfs("gc", "--keep-fetched", size, status=2, message="not a size")
        before = self.json("ls")["stored_bytes"]
        self.assertIn("would evict", self.layerfs("gc", "-n", "--keep-fetched=0.5M").stdout)
        self.assertEqual(self.json("ls")["stored_bytes"], before)
        self.layerfs("gc", "--keep-fetched=0.5M")
        self.assertLess(self.json("ls")["stored_bytes"], MIB / 2)
        self.assert_same_bytes(self.exported("hot"), HOT)


class Maintenance(Family):
    def test_verify_names_the_layer_and_whom_it_hurts_and_import_repairs_it(self):
        self.assertRegex(self.layerfs("verify").stdout, "^ok: 4 snapshots, 4 layers")
        layer = self.layers("warm")[1]
        flip_byte(layer, PAGE)
        printed = self.layerfs("verify", status=3, message="1 damaged object.*import").stdout
        self.assertIn(layer.name, printed)
        self.assertEqual(sorted(re.findall(r"hurts (\w+) +(\w+)", printed)),
                         sorted((self.ids[tag], tag) for tag in ("warm", "hot")))
        [damage] = self.json("verify", "hot", status=3)["damage"]
        self.assertEqual((damage["object"], damage["name"], len(damage["hurts"])),
                         ("layer", layer.name, 2))
        self.layerfs("verify", "base", "other")

        self.assertEqual(self.import_bytes(WARM, "warm", "--parent", "base"), self.ids["warm"])
        self.assertTrue(self.json("verify")["ok"])
        self.assert_same_bytes(self.exported("hot"), HOT)

    def test_import_repairs_a_lost_layer_manifest_or_tag(self):
        layer = self.layers("base")[0]
        for damage in (layer.unlink, lambda: flip_byte(self.store / "tags/base", 20),
                       lambda: flip_byte(self.store / "snapshots" / self.ids["base"], 20)):
            damage()
            self.layerfs("verify", status=3)
            self.layerfs("verify", "base", status=3)
            self.layerfs("show", "base", status=3)
            self.assertIn(self.ids["other"], self.layerfs("ls").stdout)
            self.import_bytes(BASE, "base")
            self.layerfs("verify")

    def test_gc_takes_only_what_no_tag_reaches(self):
        self.layerfs("rm", "base", "other", "base")
        self.layerfs("show", self.ids["other"])
        self.assertRegex(self.layerfs("gc", "-n").stdout, "^would delete 2 snapshots, 1 layer ")
        self.assertRegex(self.layerfs("gc").stdout, "^deleted 2 snapshots, 1 layer ")
        self.layerfs("show", self.ids["other"], status=1, message="layerfs ls")
        self.assert_same_bytes(self.exported("hot"), HOT)

    def test_flatten_equals_an_import_of_the_same_bytes(self):
        self.assertEqual(self.snapshot("flatten", "hot", "flat"), self.import_bytes(HOT, "direct"))
        self.assertEqual(self.snapshot("flatten", "hot", "hot", "--onto", "base"),
                         self.import_bytes(HOT, "direct", "--parent", "base"))
        self.assertEqual(len(self.layers("hot")), 2)

    def test_compress_changes_sizes_and_no_id(self):
        layers = self.layers("hot")
        report = self.json("compress", "hot", "none")
        self.assertEqual(report["bytes_after"], sum(layer.stat().st_size for layer in layers))
        self.assertGreater(report["bytes_after"], 2 * MIB)
        self.assertLess(self.json("compress", "hot", "zstd:3")["bytes_after"], 1.5 * MIB)
        self.assertEqual(self.layers("hot"), layers)
        self.assertIn(" zstd:3 ", self.layerfs("show", "base").stdout)
        self.assert_same_bytes(self.exported(self.ids["hot"]), HOT)


if __name__ == "__main__":
    harness.main()
