/* What a control plane does, through the public headers and the shared libraries. */
#include "tests/fixtures/fixture.h"

#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>

#include <layerfs/mount.h>
#include <layerfs/remote.h>
#include <layerfs/verify.h>

#include "support/cleanup.h"
#include "support/io.h"
#include "support/text.h"

#define PAGES 64
#define PAGE(n) ((n)*PAGE_BYTES)
#define LIST(...) ((const char *const[]){ __VA_ARGS__, NULL })
#define ok(call) assert_ok(call, &err)
#define refused(call, code, words) assert_refused(call, code, &err, words)

/* A program's namesake of an internal function must not take its place. */
LAYERFS_API void store_reopen(void);
void store_reopen(void)
{
	abort();
}

static struct layerfs_error err;
static struct layerfs_store *store, *other;
static struct layerfs_snapshot *base, *child, *pulled;
static struct layerfs_listing *listing;
static struct layerfs_status *status;
static uint8_t memory[PAGE(PAGES)]; /* of the child */
static char heard[4096];

static void shell(const char *line)
{
	assert_int_equal(system(line), 0); // NOLINT(cert-env33-c)
}

static void write_file(const char *path, const void *bytes, size_t len)
{
	CLEANUP(closep) int fd = open(path, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0600);

	assert_int_equal(write_all(fd, bytes, len), 0);
}

static void assert_holds_memory(const char *path)
{
	CLEANUP(freep) char *bytes = NULL;
	size_t len;

	assert_int_equal(read_whole_file(AT_FDCWD, path, MIB, &bytes, &len), 0);
	assert_int_equal(len, sizeof(memory));
	assert_true(memcmp(bytes, memory, len) == 0);
}

static void hear(void *context, const char *message)
{
	assert_ptr_equal(context, heard);
	snprintf(strchr(heard, '\0'), sizeof(heard) - strlen(heard), "%s;", message);
}

static void hear_damage(void *context, const struct layerfs_damage *damage)
{
	CLEANUP(freep)
	char *text = string_format("%s hurts %zu", damage->object, damage->hurt_count);

	hear(context, text);
}

static int hear_range(void *context, uint64_t offset, uint64_t length)
{
	CLEANUP(freep) char *text = string_format("%zu+%zu", (size_t)offset, (size_t)length);

	hear(context, text);
	return 0;
}

/* The child differs from the base in pages 3 and 4, and adds a file. */
static int set_up(void **state)
{
	const struct layerfs_import_file added = { "state", "state" };
	const struct layerfs_import_options options = { "base", .files = &added, .file_count = 1 };
	const struct layerfs_store_options listening = { .warn = hear, .context = heard };
	uint64_t seed = 1;

	*state = scratch_create();
	assert_int_equal(chdir(*state), 0);
	heard[0] = '\0';
	ok(layerfs_store_open_with("store", &listening, &store, &err));
	ok(layerfs_store_open("other", &other, &err));
	seeded_fill(&seed, memory, sizeof(memory));
	write_file("memory", memory, sizeof(memory));
	ok(layerfs_import(store, "memory", "base", NULL, NULL, &err));
	memset(memory + PAGE(3), 'x', PAGE(2));
	write_file("memory", memory, sizeof(memory));
	write_file("state", "registers", 9);
	ok(layerfs_import(store, "memory", "child", &options, NULL, &err));
	ok(layerfs_snapshot_open(store, "base", &base, &err));
	return layerfs_snapshot_open(store, "child", &child, &err);
}

static int tear_down(void **state)
{
	layerfs_unmount("mnt", LAYERFS_UNMOUNT_LAZY, NULL);
	layerfs_status_free(TAKE_PTR(status));
	layerfs_listing_free(TAKE_PTR(listing));
	layerfs_snapshot_close(TAKE_PTR(pulled));
	layerfs_snapshot_close(child);
	layerfs_snapshot_close(base);
	layerfs_store_close(other);
	layerfs_store_close(store);
	scratch_remove(*state);
	return 0;
}

static const struct layerfs_snapshot_info *describe(struct layerfs_store *in,
						    struct layerfs_snapshot *snapshot)
{
	layerfs_listing_free(TAKE_PTR(listing));
	ok(layerfs_list(in, NULL, &listing, &err));
	ok(layerfs_listing_describe(listing, snapshot, &err));
	return layerfs_listing_snapshot(listing, layerfs_snapshot_id(snapshot));
}

static void bad_names_and_unknown_options_are_refused(void **state)
{
	struct layerfs_compression compression;
	struct layerfs_version version;
	struct layerfs_id id;

	layerfs_version(&version);
	assert_int_equal(version.store_format, 1);
	ok(layerfs_compression_parse("zstd:7", &compression, &err));
	assert_int_equal(compression.level, 7);
	refused(layerfs_tag_check("-a", &err), -EINVAL, "-a");
	refused(layerfs_file_name_check("../a", &err), -EINVAL, "../a");
	refused(layerfs_tag_get(store, "chlid", &id, &err), -ENOENT, "did you mean 'child'");
	refused(layerfs_remote_check("localhost/web", NULL, &err), -EINVAL, "oci://localhost/web");
	refused(layerfs_mount_check(&(struct layerfs_mount_options){ LIST("ro,fil") }, &err),
		-EINVAL, "did you mean 'fill'");
	refused(layerfs_list(store, &(struct layerfs_list_options){ .reserved[7] = 1 }, &listing,
			     &err),
		-EINVAL, "layerfs_list needs a newer");
	refused(layerfs_push(store, "base", "./out",
			     &(struct layerfs_push_options){ .flags = LAYERFS_PULL_LAZY }, NULL,
			     &err),
		-EINVAL, "needs a newer");
	refused(layerfs_unmount(".", 2, &err), -EINVAL, "needs a newer");
}

static void a_store_that_is_not_there_is_empty_and_stays_so(void **state)
{
	CLEANUP(layerfs_store_closep) struct layerfs_store *absent = NULL;
	const struct layerfs_store_options options = { .flags = LAYERFS_STORE_NO_CREATE };

	ok(layerfs_store_open_with("absent", &options, &absent, &err));
	assert_true(layerfs_store_is_new(absent));
	assert_true(path_ends_with(layerfs_store_path(absent), "absent"));
	ok(layerfs_list(absent, NULL, &listing, &err));
	assert_int_equal(listing->snapshot_count, 0);
	ok(layerfs_verify(absent, NULL, NULL, &err) ?: layerfs_gc(absent, NULL, NULL, &err));
	assert_true(layerfs_import(absent, "memory", "a", NULL, NULL, &err) < 0);
	assert_true(layerfs_pull(absent, "./store", "base", NULL, NULL, &err) < 0);
	assert_int_equal(access("absent", F_OK), -1);
}

static void a_listing_tells_names_files_and_costs(void **state)
{
	const struct layerfs_snapshot_info *info;
	const struct layerfs_layer_info *bottom, *top;

	ok(layerfs_tag_set(child, "alias", &err));
	info = describe(store, child);
	assert_int_equal(listing->tag_count, 3);
	assert_ptr_equal(listing->tags[0].snapshot, info);
	assert_int_equal(info->tag_count, 2);
	assert_string_equal(info->tags[0], "alias");
	assert_string_equal(info->tags[1], "child");
	assert_int_equal(info->size, sizeof(memory) + 9);
	assert_string_equal(info->files[1].name, "state");
	bottom = layerfs_listing_layer(listing, &info->files[0].layers[0]);
	top = layerfs_listing_layer(listing, &info->files[0].layers[1]);
	assert_int_equal(bottom->snapshots, 2);
	assert_int_equal(info->shared_bytes, bottom->stored_bytes);
	assert_int_equal(bottom->data_pages, PAGES);
	assert_int_equal(top->snapshots, 1);
	assert_null(layerfs_listing_layer(listing, &info->id));
}

static void a_diff_gives_ranges_of_bytes(void **state)
{
	ok(layerfs_diff(base, child, "memory", hear_range, heard, &err));
	ok(layerfs_diff(base, child, "state", hear_range, heard, &err));
	ok(layerfs_diff(child, child, "state", hear_range, heard, &err));
	assert_string_equal(heard, "12288+8192;0+9;");
	refused(layerfs_diff(base, child, "disk", hear_range, heard, &err), -ENOENT, "'disk'");
}

static void bytes_come_back_after_flatten_and_compress(void **state)
{
	CLEANUP(closep) int fd = open("by-fd", O_WRONLY | O_CREAT | O_CLOEXEC, 0600);
	struct layerfs_compress_report report;
	struct layerfs_id id, tagged;

	ok(layerfs_flatten(child, "flat", NULL, &id, &err));
	ok(layerfs_tag_get(store, "flat", &tagged, &err));
	assert_memory_equal(&id, &tagged, sizeof(id));
	ok(layerfs_snapshot_open(store, "flat", &pulled, &err));
	assert_int_equal(describe(store, pulled)->files[0].layer_count, 1);
	ok(layerfs_compress(pulled, (struct layerfs_compression){ LAYERFS_CODEC_NONE }, &report,
			    &err));
	assert_true(report.layers == 2 && report.bytes_after > report.bytes_before);

	ok(layerfs_export(pulled, NULL, "tree", &err)
		   ?: layerfs_export(pulled, "memory", "one", &err));
	ok(layerfs_export_fd(pulled, "memory", fd, &err));
	assert_holds_memory("tree/memory");
	assert_holds_memory("one");
	assert_holds_memory("by-fd");
	ok(layerfs_id_of_file("one", NULL, &id, &err));
	layerfs_id_of_bytes(memory, sizeof(memory), &tagged);
	assert_memory_equal(&id, &tagged, sizeof(id));
}

/* The small layer is held in memory by then, and the damage must show all the same. */
static void verify_finds_damage_to_a_layer_that_is_open(void **state)
{
	const struct layerfs_verify_options options = { LIST("child"), hear_damage, heard };
	struct layerfs_verify_report report = { 0 };

	ok(layerfs_export(child, NULL, "tree", &err) ?: layerfs_verify(store, NULL, &report, &err));
	assert_true(report.snapshots == 2 && report.layers == 3);
	shell("for f in store/layers/*; do cp $f cut; truncate -s 100 cut; mv -f cut $f; done");
	refused(layerfs_verify(store, &options, &report, &err), -EBADMSG, "3 damaged objects");
	assert_int_equal(report.damaged, 3);
	assert_non_null(strstr(heard, "layer hurts 2;"));
}

static void note_progress(void *context, uint64_t done, uint64_t total)
{
	if (done > 0 && done == total)
		*(_Atomic uint64_t *)context = done;
}

static void progress_is_reported_and_can_be_cancelled(void **state)
{
	CLEANUP(layerfs_store_closep) struct layerfs_store *watched = NULL;
	struct layerfs_store_options options = { 0 };
	_Atomic uint64_t done = 0;

	ok(layerfs_progress_new(note_progress, &done, &options.progress, &err));
	ok(layerfs_store_open_with("store", &options, &watched, &err));
	ok(layerfs_push(watched, "base", "./out", NULL, NULL, &err));
	assert_true(done >= sizeof(memory));
	layerfs_progress_cancel(options.progress);
	refused(layerfs_import(watched, "memory", "late", NULL, NULL, &err), -ECANCELED,
		"interrupted");
	layerfs_store_close(TAKE_PTR(watched));
	layerfs_progress_free(options.progress);
}

static void an_encrypted_snapshot_needs_its_secret(void **state)
{
	const struct layerfs_push_options sealing = { .secret = "secret", .public_base = "base" };
	const struct layerfs_pull_options opening = { .secret = "secret" };
	struct layerfs_transfer_report report;

	ok(layerfs_keygen("secret", &err)
		   ?: layerfs_push(store, "child", "./out", &sealing, NULL, &err));
	refused(layerfs_keygen("secret", &err), -EEXIST, "never overwritten");
	refused(layerfs_pull(other, "./out", "child", NULL, NULL, &err), -ENOKEY, "encrypted");
	ok(layerfs_pull(other, "./out", "child", &opening, &report, &err));
	assert_memory_equal(&report.id, layerfs_snapshot_id(child), sizeof(report.id));
	refused(layerfs_push(other, "child", "./clear", NULL, NULL, &err), -ENOKEY, "confidential");
	refused(layerfs_push(store, "base", "./clear",
			     &(struct layerfs_push_options){ .public_base = "base" }, NULL, &err),
		-EINVAL, "secret");
}

static void a_signature_travels_and_is_demanded(void **state)
{
	const struct layerfs_pull_options trusting = { .trust = LIST("public.pem") };
	struct layerfs_transfer_report report;

	shell("openssl genpkey -algorithm ed25519 -out key.pem && openssl pkey -in key.pem -pubout "
	      "-out public.pem");
	ok(layerfs_push(store, "base", "./out", NULL, NULL, &err)
		   ?: layerfs_sign(child, "key.pem", &err));
	ok(layerfs_push(store, "child", "./out", NULL, &report, &err));
	assert_true(report.layers == 3 && report.layers_moved == 2);
	refused(layerfs_pull(other, "./out", "base", &trusting, NULL, &err), -EBADMSG, "sign");
	refused(layerfs_pull(other, "./out", "child",
			     &(struct layerfs_pull_options){ .trust = LIST(NULL) }, NULL, &err),
		-EBADMSG, "sign");
	refused(layerfs_pull(other, "./out", "child",
			     &(struct layerfs_pull_options){
				     .mirrors = LIST("a", "b", "c", "d", "e", "f", "g", "h") },
			     NULL, &err),
		-E2BIG, "at most 7");
	ok(layerfs_pull(other, "./out:child", "here", &trusting, &report, &err));
	assert_memory_equal(&report.id, layerfs_snapshot_id(child), sizeof(report.id));
	ok(layerfs_snapshot_open(other, "here", &pulled, &err));
	assert_int_equal(describe(other, pulled)->signer_count, 1);
}

static void a_remote_is_listed_verified_and_cleaned(void **state)
{
	const struct layerfs_remote_options now = { .flags = LAYERFS_REMOTE_NO_GRACE };
	struct layerfs_gc_report report;
	struct layerfs_id id;

	ok(layerfs_push(store, "base", "./remote", NULL, NULL, &err));
	ok(layerfs_push(store, "child", "./remote", NULL, NULL, &err));
	layerfs_store_close(TAKE_PTR(other));
	ok(layerfs_remote_open("./remote:child", NULL, &other, &id, &err));
	assert_memory_equal(&id, layerfs_snapshot_id(child), sizeof(id));
	ok(layerfs_list(other, NULL, &listing, &err));
	assert_int_equal(listing->tag_count, 2);
	ok(layerfs_verify(other, &(struct layerfs_verify_options){ .snapshots = LIST("child") },
			  NULL, &err));

	refused(layerfs_remote_remove(LIST("./remote:none"), NULL, &err), -ENOENT, "no tag 'none'");
	ok(layerfs_remote_remove(LIST("./remote:child"), NULL, &err));
	ok(layerfs_remote_gc("./remote", NULL, &report, &err));
	assert_int_equal(report.snapshots, 0);
	ok(layerfs_remote_gc("./remote", &now, &report, &err));
	assert_int_equal(report.snapshots, 1);
}

static void lazy_pages_are_fetched_evicted_and_missed(void **state)
{
	const struct layerfs_pull_options lazy = { .flags = LAYERFS_PULL_LAZY };
	const struct layerfs_check_options asking = { .on_damage = hear_damage, .context = heard };
	struct layerfs_evict_report evicted;
	struct layerfs_check_report remotes = { 0 };
	uint64_t seed = 2;
	static uint8_t large[4 * MIB];

	seeded_fill(&seed, large, sizeof(large));
	write_file("large", large, sizeof(large));
	ok(layerfs_import(store, "large", "large", NULL, NULL, &err));
	ok(layerfs_push(store, "large", "./out", NULL, NULL, &err)
		   ?: layerfs_pull(other, "./out", "large", &lazy, NULL, &err));
	ok(layerfs_snapshot_open(other, "large", &pulled, &err));
	assert_int_equal(
		layerfs_snapshot_read(pulled, "memory", memory, sizeof(memory), 2 * MIB, &err),
		-EREMOTE);
	layerfs_snapshot_close(TAKE_PTR(pulled));

	ok(layerfs_store_fetch_on_demand(other, 0, &err)
		   ?: layerfs_snapshot_open(other, "large", &pulled, &err));
	ok(layerfs_snapshot_read(pulled, "memory", memory, sizeof(memory), 2 * MIB, &err));
	assert_true(memcmp(memory, large + 2 * MIB, sizeof(memory)) == 0);
	ok(layerfs_evict(other, 0, NULL, &evicted, &err));
	assert_true(evicted.layers == 1 && evicted.bytes >= sizeof(memory));

	shell("rm out/layers/*");
	ok(layerfs_list(other, NULL, &listing, &err)
		   ?: layerfs_check_remotes(other, listing, &asking, &remotes, &err));
	assert_int_equal(remotes.gone, 1);
	assert_string_equal(heard, "layer hurts 1;");
}

static void need_fuse(void)
{
	if (access("/dev/fuse", R_OK | W_OK) < 0)
		skip_optional("/dev/fuse cannot be opened");
	shell("mkdir mnt");
}

static uint64_t counter(const char *key)
{
	layerfs_status_free(TAKE_PTR(status));
	ok(layerfs_status_read("mnt", 0, &status, &err));
	ok(status->mounts->failure.code);
	for (size_t i = 0; i < status->mounts->counter_count; i++)
		if (strcmp(status->mounts->counters[i].key, key) == 0)
			return status->mounts->counters[i].value;
	fail_msg("no counter %s", key);
	return 0;
}

static void *await_end_of_pipe(void *fd)
{
	return read(*(int *)fd, &(char){ 0 }, 1) == 0 ? fd : NULL;
}

/* The caller has a thread, a pipe that children inherit, and ignores SIGHUP and SIGCHLD. */
static void a_mount_from_any_caller_serves_and_upgrades(void **state)
{
	const struct layerfs_mount_options options = { LIST("threads=2"), .only = LIST("child") };
	uint64_t bytes, daemon;
	pthread_t thread;
	int ends[2], fd;
	uint8_t *mapped;

	need_fuse();
	assert_int_equal(pipe(ends), 0);
	assert_int_equal(pthread_create(&thread, NULL, await_end_of_pipe, ends), 0);
	signal(SIGHUP, SIG_IGN);
	signal(SIGCHLD, SIG_IGN);
	refused(layerfs_mount(store, "mnt",
			      &(struct layerfs_mount_options){ .only = LIST("chlid") }, &err),
		-EIO, "did you mean 'child'");
	refused(layerfs_mount(store, "mnt", &(struct layerfs_mount_options){ .program = "none" },
			      &err),
		-ENOENT, "cannot run");
	ok(layerfs_mount(store, "mnt", &options, &err));
	daemon = counter("supervisor_pid");
	signal(SIGCHLD, SIG_DFL);
	close(ends[1]);
	assert_int_equal(pthread_join(thread, NULL), 0);
	close(ends[0]);
	refused(layerfs_mount(store, "mnt", NULL, &err), -EBUSY, "already mounted");
	assert_int_equal(access("mnt/tags/base", F_OK), -1);

	fd = open("mnt/tags/child/memory", O_RDONLY | O_CLOEXEC);
	mapped = mmap(NULL, sizeof(memory), PROT_READ | PROT_WRITE, MAP_PRIVATE, fd, 0);
	assert_ptr_not_equal(mapped, MAP_FAILED);
	close(fd);
	assert_int_equal(kill((pid_t)daemon, SIGHUP), 0);
	for (int tries = 0; counter("upgrades") == 0; usleep(10000))
		assert_true(++tries < 6000);
	assert_true(memcmp(mapped, memory, sizeof(memory)) == 0);
	assert_true(counter("reads") > 0);
	assert_string_equal(status->mounts->snapshots->tags[0], "child");
	assert_int_equal(status->mounts->snapshots->mappers->pid, getpid());
	assert_int_equal(status->mounts->usage.shared_bytes, sizeof(memory));
	refused(layerfs_unmount("mnt", 0, &err), -EBUSY, "mapped by");
	munmap(mapped, sizeof(memory));

	ok(layerfs_warm(child, NULL, &bytes, &err));
	assert_int_equal(bytes, PAGE(PAGES + 1));
	ok(layerfs_warm_path("mnt/tags/child/state", NULL, &bytes, &err));
	assert_int_equal(bytes, PAGE(1));
	refused(layerfs_warm(base, NULL, &bytes, &err), -ENOENT, "no mount shows");
	ok(layerfs_unmount("mnt", 0, &err));
	refused(layerfs_status_read("mnt", 0, &status, &err), -ENOENT, "not a layerfs mount");
	assert_int_equal(waitpid(-1, NULL, WNOHANG | __WALL), -1);
}

static void a_daemon_forked_by_the_caller_upgrades_to_the_program(void **state)
{
	int result;

	need_fuse();
	if (fork() == 0)
		_exit(layerfs_mount_serve(store, "mnt", NULL, NULL) != 0);
	assert_true(wait(&result) > 0 && result == 0);
	assert_int_equal(kill((pid_t)counter("supervisor_pid"), SIGHUP), 0);
	for (int tries = 0; counter("upgrades") == 0; usleep(10000))
		assert_true(++tries < 6000);
	assert_holds_memory("mnt/tags/child/memory");
	assert_true(layerfs_mount_resume(-1, true, &err) < 0);
}

#define TEST(name) cmocka_unit_test_setup_teardown(name, set_up, tear_down)

int main(void)
{
	const struct CMUnitTest tests[] = {
		TEST(bad_names_and_unknown_options_are_refused),
		TEST(a_store_that_is_not_there_is_empty_and_stays_so),
		TEST(a_listing_tells_names_files_and_costs),
		TEST(a_diff_gives_ranges_of_bytes),
		TEST(bytes_come_back_after_flatten_and_compress),
		TEST(verify_finds_damage_to_a_layer_that_is_open),
		TEST(progress_is_reported_and_can_be_cancelled),
		TEST(an_encrypted_snapshot_needs_its_secret),
		TEST(a_signature_travels_and_is_demanded),
		TEST(a_remote_is_listed_verified_and_cleaned),
		TEST(lazy_pages_are_fetched_evicted_and_missed),
		TEST(a_mount_from_any_caller_serves_and_upgrades),
		TEST(a_daemon_forked_by_the_caller_upgrades_to_the_program),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
