"""How every command behaves: parsing, messages, signals, pipes and terminals."""

import contextlib
import fcntl
import os
import pty
import signal
import struct
import subprocess
import termios

import harness
from harness import ID_PREFIX, LAYERFS, MIB, TIME_LIMIT, prose, tree_state, wait_for

DATA = prose(4 * MIB)


class Parsing(harness.Case):
    def test_options_stand_anywhere(self):
        self.file("in", b"bytes")
        lines = ("import in t --as import --store s", "--store=s --as import import in t",
                 "import --store s in -q --as=import t", "--store s import --as import -- in t")
        self.assertEqual(len({self.snapshot(*line.split()) for line in lines}), 1)
        self.assertEqual(self.exported("t", "import", env={"LAYERFS_STORE": "s"}), b"bytes")
        self.assertFalse(self.store.exists())

    def test_bad_usage_says_what_was_meant_and_creates_nothing(self):
        for line, message in (
                ("", "Usage: layerfs COMMAND"),
                ("improt a b", "unknown command 'improt'; did you mean 'import'"),
                ("moutn mnt -o ro", "did you mean 'mount'"),
                ("mount mnt -o alow_other", "did you mean 'allow_other'"),
                ("list", "did you mean 'ls'"),
                ("version", "did you mean '--version'"),
                ("status --timeout soon", "--timeout takes a number of seconds"),
                ("frobnicate", "unknown command 'frobnicate'\n.*--help"),
                ("import a b --parnet c", "did you mean '--parent'"),
                ("import a b -parent c", "did you mean '--parent'"),
                ("--jsno ls", "did you mean '--json'"),
                ("import a b --par c", "unknown option '--par'"),
                ("import a b --par", "unknown option '--par'"),
                ("gc --dry=no", "unknown option '--dry=no'"),
                ("import a b --r", "unknown option '--r'"),
                ("gc -nx", "unknown option '-nx'"),
                ("mount mnt -fo", "--options needs a value"),
                ("ls --diff", "unknown option '--diff'"),
                ("import a", "missing argument\nUsage: layerfs import SOURCE TAG"),
                ("tag a b c", "unexpected argument 'c'"),
                ("import a b --parent", "--parent needs a value"),
                ("ls --store=", "--store needs a value"),
                ("gc --dry-run=no", "takes no value"),
                ("import a b --as x --as y", "--as is given twice"),
                ("compress a brotli", "brotli.*zstd")):
            with self.subTest(line):
                self.assertEqual(self.layerfs(*line.split(), status=2, message=message).stdout, "")
        self.assertFalse(self.store.exists())

    def test_a_mistyped_store_or_tenant_is_pointed_out(self):
        self.layerfs("verify", message="there is no store at .*store")
        self.import_bytes(b"x", "warm")
        self.assertEqual(self.layerfs("verify").stderr, "")
        self.layerfs("mount", "--only", "wram", self.dir, status=1, message="did you mean 'warm'")

    def test_version(self):
        plain = {"LAYERFS_HASHER": "openssl"}
        self.assertRegex(self.layerfs("--version", env=plain).stdout,
                         r"\Alayerfs \d+\.\d+\.\d+\nstore format: 1\nhasher: openssl\n\Z")
        self.assertEqual(self.json("-V", env=plain)["hasher"], "openssl")

    def test_names_stay_text(self):
        name = 'a"\\\x1b[2J\n\udcff'
        self.assertNotIn("\x1b", self.layerfs("show", name, status=1).stderr)
        self.file(name, b"")
        shown = 'a"\\\\x1b[2J\\x0a\\xff'
        self.assertTrue(self.layerfs("id", name).stdout.endswith(f"  {shown}\n"))
        self.assertEqual(self.json("id", name)["files"][0]["name"], shown)

    def test_quiet_keeps_results_alone(self):
        made = self.json("import", "-", "a", input=b"a")["id"]
        self.assertEqual(ID_PREFIX + self.snapshot("-q", "import", "-", "a", input=b"a"), made)
        self.import_bytes(b"b", "b")
        for line, result in (("verify", ""), ("gc", ""), ("compress a none", ""),
                             ("diff a b", "0 1 memory\n")):
            done = self.layerfs("--quiet", *line.split())
            self.assertEqual((done.stdout, done.stderr), (result, ""))


class Interruptions(harness.Case):
    def setUp(self):
        super().setUp()
        self.import_bytes(DATA, "base")

    def start_reading_a_pipe(self, *arguments):
        """The write returns only once the command is well under way."""
        process = self.spawn(LAYERFS, *arguments, stdin=subprocess.PIPE,
                             preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL))
        process.stdin.write(DATA[::-1])
        process.stdin.flush()
        return process

    def assert_ended_by(self, process, number):
        self.assertEqual(process.wait(TIME_LIMIT), -number)
        self.assertEqual(process.stdout.read(), b"")
        self.assertIn(b"interrupted", process.stderr.read())

    def test_a_signal_ends_a_stalled_command_and_leaves_nothing(self):
        before = tree_state(self.store)
        for number, line in ((signal.SIGINT, "import - base"), (signal.SIGTERM, "import - new"),
                             (signal.SIGINT, "id -")):
            process = self.start_reading_a_pipe(*line.split())
            process.send_signal(number)
            self.assert_ended_by(process, number)
        self.assertEqual(tree_state(self.store), before)

    def test_ctrl_c_that_also_ends_the_writer_commits_no_half_image(self):
        before = tree_state(self.store)
        process = self.start_reading_a_pipe("import", "-", "base")
        process.send_signal(signal.SIGINT)
        process.stdin.close()
        self.assert_ended_by(process, signal.SIGINT)
        self.assertEqual(tree_state(self.store), before)

    def test_a_signal_that_comes_twice_still_cleans_up(self):
        before = tree_state(self.store)
        process = self.start_reading_a_pipe("import", "-", "base")
        for number in (signal.SIGTERM, signal.SIGINT) * 20:
            process.send_signal(number)
        self.assertLess(process.wait(TIME_LIMIT), 0)
        self.assertEqual(tree_state(self.store), before)

    def test_a_signal_ends_an_export_that_nobody_reads(self):
        process = self.spawn(LAYERFS, "export", "base/memory", "-")
        process.stdout.read(1)
        process.terminate()
        self.assertEqual(process.wait(TIME_LIMIT), -signal.SIGTERM)

    def test_a_closed_pipe_ends_silently(self):
        for line in ("export base/memory -", "ls", "show base", "verify", "--help"):
            reader, writer = os.pipe()
            os.close(reader)
            done = self.layerfs(*line.split(), stdout=writer, status=-signal.SIGPIPE)
            os.close(writer)
            self.assertEqual(done.stderr, "")

    def test_a_result_that_cannot_be_written_is_a_failure(self):
        with open("/dev/full", "wb") as full:
            for line in ("export base/memory -", "ls", "--version"):
                self.layerfs(*line.split(), stdout=full, status=1, message="No space left")

    def test_closed_standard_output_is_not_reused_for_the_store(self):
        before = tree_state(self.store)
        self.command("sh", "-c", '"$0" export base/memory - >&-', LAYERFS, status=1,
                     message="Bad file descriptor")
        self.assertEqual(tree_state(self.store), before)


class Terminal(harness.Case):
    def setUp(self):
        super().setUp()
        self.screen, self.terminal = pty.openpty()
        self.addCleanup(os.close, self.screen)
        self.addCleanup(os.close, self.terminal)
        os.set_blocking(self.screen, False)
        fcntl.ioctl(self.terminal, termios.TIOCSWINSZ, struct.pack("HHHH", 24, 80, 0, 0))
        self.shown = ""
        self.base = self.import_bytes(DATA, "base")

    def read_screen(self):
        with contextlib.suppress(BlockingIOError):
            while True:
                self.shown += os.read(self.screen, 4096).decode()
        return self.shown

    def test_progress_shows_on_a_terminal_alone_and_is_erased(self):
        export = (LAYERFS, "export", "base/memory", "-")
        piped = self.spawn(*export)
        quiet = self.spawn(*export, "--quiet", stderr=self.terminal)
        drawing = self.spawn(LAYERFS, "id", "-", stdin=subprocess.PIPE, stderr=self.terminal)
        drawing.stdin.write(DATA * 10)
        wait_for(lambda: self.read_screen().count("B/s") >= 2, "the rate of a pipe")
        self.assertEqual(piped.communicate(timeout=TIME_LIMIT)[1], b"")
        for process in (quiet, drawing):
            process.communicate(timeout=TIME_LIMIT)
        self.assertNotIn("export", self.read_screen())

        self.shown = ""
        drawing = self.spawn(*export, stderr=self.terminal)
        wait_for(lambda: "left" in self.read_screen(), "the bar")
        self.assert_same_bytes(drawing.communicate(timeout=TIME_LIMIT)[0], DATA)
        self.assertRegex(self.read_screen(), r"\rexport \[[#-]+\] +\d+% of 4.0 MiB .*B/s .* left")
        self.assertRegex(self.shown, r"\r {79}\r\Z")
        self.assertLess(max(map(len, self.shown.split("\r"))), 80)

    def test_reports_fit_80_columns(self):
        self.import_bytes(DATA + b"more", "a-tag-of-some-length-123", "--parent", "base")
        self.import_bytes(b"other", "a-longer-tag-" + "x" * 30)
        for line in ("ls", "ls --tree", "show base", "--help"):
            self.layerfs(*line.split(), stdout=self.terminal)
            self.assertLessEqual(max(map(len, self.read_screen().splitlines())), 80, self.shown)
        self.assertIn(f" {self.base[:12]} ", self.shown)

    def test_images_neither_go_to_nor_come_from_a_terminal(self):
        self.layerfs("export", "base/memory", "-", stdout=self.terminal, status=2,
                     message="terminal")
        self.layerfs("import", "-", "t", stdin=self.terminal, status=2, message="terminal")


if __name__ == "__main__":
    harness.main()
