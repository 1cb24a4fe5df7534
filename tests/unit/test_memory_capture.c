/* What a capture stores, and what it leaves. $LAYERFS_TEST_GENERATIONS makes the long test longer.
 */
#include <signal.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <sys/wait.h>

#include "layers/lazy/copy/partial.h"
#include "layers/read/snapshot.h"
#include "support/io.h"
#include "tests/fixtures/mapped.h"

#define SIZE (64 * PAGE_BYTES)

struct shape {
	size_t layers, files;
	uint64_t top_data_pages, top_zero_pages;
};

static struct shape shape_of(const struct mounted *mounted, const char *tag)
{
	CLEANUP(layerfs_snapshot_closep) struct layerfs_snapshot *snapshot = NULL;
	struct layerfs_error err;
	const struct stack *stack;
	const struct layer *top;

	assert_ok(layerfs_snapshot_open(mounted->store, tag, &snapshot, &err), &err);
	assert_ok(snapshot_stack(snapshot, "memory", &stack, &err), &err);
	top = stack->layers[stack->layer_count - 1];
	return (struct shape){ stack->layer_count, snapshot_manifest(snapshot)->entry_count,
			       top->index.data_pages, top->zero_pages };
}

static void only_pages_that_differ_are_stored_as_an_import_would(void **state)
{
	CLEANUP(guest_stop) struct guest guest = guest_start(*state, "differ", SIZE, NULL);
	struct layerfs_id captured, imported, again;

	memcpy(guest.ram, guest.bytes, SIZE);
	guest_write(&guest, 3, 2);
	memset(guest.bytes + 9 * PAGE_BYTES, 0, PAGE_BYTES);
	memset(guest.ram + 9 * PAGE_BYTES, 0, PAGE_BYTES);
	captured = guest_capture(&guest, "child");
	assert_int_equal(shape_of(*state, "child").top_data_pages, 2);
	assert_int_equal(shape_of(*state, "child").top_zero_pages, 1);
	assert_int_equal(guest_usage(&guest).private_bytes, 0);

	imported = mounted_import(*state, "imported", "differ", guest.bytes, SIZE);
	again = guest_capture(&guest, "again");
	assert_memory_equal(&captured, &imported, sizeof(captured));
	assert_memory_equal(&captured, &again, sizeof(captured));
}

static void any_length_maps_and_bytes_past_the_end_are_not_stored(void **state)
{
	static const size_t sizes[] = { 0, 1, PAGE_BYTES - 1, PAGE_BYTES, 3 * PAGE_BYTES + 1 };

	for (size_t i = 0; i < 2 * ARRAY_SIZE(sizes); i++) {
		size_t size = sizes[i / 2];
		CLEANUP(guest_stop) struct guest guest = guest_start(*state, "length", size, NULL);
		struct layerfs_capture *capture;
		struct layerfs_id captured, imported;

		guest_write(&guest, 0, pages_in(size));
		if (i % 2) {
			captured = guest_capture(&guest, "child");
		} else {
			assert_ok(layerfs_capture_begin(guest.memory, &capture, &guest.err),
				  &guest.err);
			assert_ok(layerfs_capture_commit(capture, "child", &captured, &guest.err),
				  &guest.err);
		}
		imported = mounted_import(*state, "imported", "length", guest.bytes, size);
		assert_memory_equal(&captured, &imported, sizeof(captured));
		assert_ok(layerfs_memory_reset(guest.memory, &guest.err), &guest.err);
		assert_same_pages(guest.ram, guest.bytes, size);
	}
}

static void file_keeps_its_name_and_no_other_file_rides_along(void **state)
{
	static const char *const names[] = {
		"ram (deleted)", "blobs/sha256/r a m",
		"snapshots/0123456789abcdef0123456789abcdef0123456789abcdef0123456789abcdef/memory"
	};
	CLEANUP(guest_stop) struct guest guest = guest_start(*state, "names", SIZE, NULL);

	for (size_t i = 0; i < ARRAY_SIZE(names); i++) {
		const struct layerfs_capture_file file = { names[i], guest.bytes, SIZE };
		const struct layerfs_capture_options options = { .files = &file, .file_count = 1 };
		struct layerfs_memory *memory;
		char path[PATH_MAX];
		int fd;

		assert_ok(layerfs_memory_capture_with(guest.memory, "named", &options, NULL,
						      &guest.err),
			  &guest.err);
		snprintf(path, sizeof(path), "%s/tags/named/%s", guest.mounted->mount, names[i]);
		assert_ok(layerfs_memory_map(path, NULL, &memory, &guest.err), &guest.err);
		assert_ok(layerfs_memory_open_file(memory, "memory", &fd, &guest.err), &guest.err);
		close(fd);

		*(uint8_t *)layerfs_memory_address(memory) = ++guest.bytes[0];
		assert_ok(layerfs_memory_capture(memory, "renamed", NULL, &guest.err), &guest.err);
		assert_stored(*state, "renamed", names[i], guest.bytes, SIZE);
		assert_int_equal(layerfs_memory_open_file(memory, "memory", &fd, NULL), -ENOENT);
		layerfs_memory_unmap(memory);
	}
}

static void two_steps_store_the_moment_of_the_first(void **state)
{
	CLEANUP(guest_stop) struct guest guest = guest_start(*state, "steps", SIZE, NULL);
	struct layerfs_capture *capture, *second;
	uint8_t paused[SIZE];
	char registers[] = "rip=1";

	guest_write(&guest, 1, 4);
	memcpy(paused, guest.bytes, SIZE);
	assert_ok(layerfs_capture_begin(guest.memory, &capture, &guest.err), &guest.err);
	assert_ok(layerfs_capture_add(capture, "state", registers, 5, &guest.err), &guest.err);
	assert_int_equal(layerfs_capture_add(capture, "../state", registers, 5, NULL), -EINVAL);
	registers[4] = '2';
	guest_write(&guest, 4, 2);
	assert_refused(layerfs_capture_begin(guest.memory, &second, &guest.err), -EBUSY, &guest.err,
		       "commit or abort");
	assert_int_equal(layerfs_memory_reset(guest.memory, NULL), -EBUSY);

	assert_ok(layerfs_capture_commit(capture, "paused", NULL, &guest.err), &guest.err);
	assert_stored(*state, "paused", "memory", paused, SIZE);
	assert_stored(*state, "paused", "state", "rip=1", 5);
	guest_capture(&guest, "later");
	assert_int_equal(shape_of(*state, "later").top_data_pages, 2);
	assert_int_equal(shape_of(*state, "later").files, 1);
}

static void switch_back_after_a_commit_undoes_the_captured_writes(void **state)
{
	CLEANUP(guest_stop) struct guest guest = guest_start(*state, "back", SIZE, NULL);
	struct layerfs_capture *capture;

	/* The page is then neither marked nor mapped otherwise than the target wants it. */
	guest_track(&guest);
	guest.ram[0]++;
	layerfs_memory_mark(guest.memory, 0, 1);
	assert_ok(layerfs_capture_begin(guest.memory, &capture, &guest.err), &guest.err);
	assert_ok(layerfs_capture_commit(capture, NULL, NULL, &guest.err), &guest.err);
	assert_ok(
		layerfs_memory_restore(guest.memory, mounted_path(*state, "back").text, &guest.err),
		&guest.err);
	assert_same_pages(guest.ram, guest.bytes, SIZE);
}

static void full_disk_forgets_no_page(void **state)
{
	for (int tracked = 0; tracked < 2; tracked++) {
		CLEANUP(guest_stop) struct guest guest = guest_start(*state, "full", SIZE, NULL);
		struct rlimit usual, small;
		int ret;

		if (tracked)
			guest_track(&guest);
		guest_write(&guest, 10, 20);
		assert_ok(layerfs_memory_discard(guest.memory, 0, PAGE_BYTES, &guest.err),
			  &guest.err);
		memset(guest.bytes, 0, PAGE_BYTES);

		signal(SIGXFSZ, SIG_IGN);
		assert_int_equal(getrlimit(RLIMIT_FSIZE, &usual), 0);
		small = (struct rlimit){ PAGE_BYTES, usual.rlim_max };
		assert_int_equal(setrlimit(RLIMIT_FSIZE, &small), 0);
		ret = layerfs_memory_park(guest.memory, "full", NULL);
		assert_int_equal(setrlimit(RLIMIT_FSIZE, &usual), 0);
		assert_int_equal(ret, -EFBIG);

		assert_same_pages(guest.ram, guest.bytes, SIZE);
		guest_capture(&guest, "full");
	}
}

static void nothing_is_released_unless_the_mount_serves_the_new_snapshot(void **state)
{
	CLEANUP(guest_stop) struct guest guest = guest_start(*state, "only", SIZE, NULL);
	const char *sign = "cd \"$0\" && openssl genpkey -algorithm ed25519 -out key && "
			   "openssl pkey -in key -pubout -out public && "
			   "\"$1\" --store store sign --key key only";
	char tenant[PATH_MAX], path[2 * PATH_MAX], public[PATH_MAX];
	int ret;

	/* A capture is not signed. */
	assert_int_equal(run_and_wait((const char *[]){ "sh", "-ec", sign, guest.mounted->folder,
							program_path().text, NULL }),
			 0);
	snprintf(public, sizeof(public), "%s/public", guest.mounted->folder);
	snprintf(tenant, sizeof(tenant), "%s/tenant", guest.mounted->folder);
	snprintf(path, sizeof(path), "%s/tags/only/memory", tenant);
	assert_int_equal(mkdir(tenant, 0700), 0);
	assert_int_equal(mounted_run(*state, "mount", "--trust", public, tenant, NULL), 0);
	assert_ok(layerfs_memory_restore(guest.memory, path, &guest.err), &guest.err);
	guest_write(&guest, 5, 3);
	ret = layerfs_memory_park(guest.memory, "hidden", &guest.err);
	assert_same_pages(guest.ram, guest.bytes, SIZE);
	assert_int_equal(guest_usage(&guest).private_bytes, 3 * PAGE_BYTES);

	assert_int_equal(
		layerfs_memory_restore(guest.memory, mounted_path(*state, "only").text, NULL), 0);
	assert_int_equal(mounted_run(*state, "umount", tenant, NULL), 0);
	assert_true(ret < 0);
	assert_int_equal(access(mounted_path(*state, "hidden").text, F_OK), -1);
}

static void tracked_capture_releases_pages_that_were_written_in_vain(void **state)
{
	CLEANUP(guest_stop) struct guest guest = guest_start(*state, "vain", SIZE, NULL);

	guest_track(&guest);
	/* The guest takes a page back from the VMM's own balloon, and gives it its old bytes. */
	assert_ptr_equal(mmap(guest.ram, PAGE_BYTES, PROT_READ | PROT_WRITE,
			      MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0),
			 guest.ram);
	memcpy(guest.ram, guest.bytes, SIZE);
	layerfs_memory_mark(guest.memory, 0, SIZE);
	guest_write(&guest, 3, 2);
	guest_capture(&guest, "vain");
	assert_int_equal(guest_usage(&guest).private_bytes, 0);
}

static void process_that_dropped_its_privileges_is_told_what_to_do(void **state)
{
	CLEANUP(guest_stop) struct guest guest = guest_start(*state, "jailed", SIZE, NULL);
	pid_t child = fork();
	int status;

	if (child == 0) {
		if ((getuid() == 0 && setuid(65534) < 0) || prctl(PR_SET_DUMPABLE, 0) < 0)
			_exit(2);
		_exit(layerfs_memory_capture(guest.memory, NULL, NULL, &guest.err) != -EACCES ||
		      !strstr(guest.err.message, "PR_SET_DUMPABLE"));
	}
	assert_int_equal(waitpid(child, &status, 0), child);
	assert_int_equal(status, 0);
}

static void moved_tags_and_gc_leave_the_current_snapshot_alone(void **state)
{
	CLEANUP(guest_stop) struct guest guest = guest_start(*state, "moved", SIZE, NULL);
	const struct layerfs_capture_file file = { "state", "one", 3 };
	const struct layerfs_capture_options options = { .files = &file, .file_count = 1 };
	char text[4] = "";
	int fd;

	/* The new snapshot shares its memory's inode with one that keeps its tag. */
	assert_ok(layerfs_memory_capture_with(guest.memory, "twin", &options, NULL, &guest.err),
		  &guest.err);
	mounted_import(*state, "twin", NULL, "other", 5);
	assert_ok(layerfs_gc(guest.mounted->store, NULL, NULL, &guest.err), &guest.err);
	assert_ok(layerfs_memory_open_file(guest.memory, "state", &fd, &guest.err), &guest.err);
	assert_int_equal(read(fd, text, 3), 3);
	assert_string_equal(text, "one");
	close(fd);

	assert_ok(layerfs_tag_remove(guest.mounted->store, "moved", &guest.err), &guest.err);
	for (size_t page = 0; page < 3; page++) {
		guest_write(&guest, page, 1);
		assert_ok(layerfs_memory_park(guest.memory, NULL, &guest.err), &guest.err);
		assert_ok(layerfs_gc(guest.mounted->store, NULL, NULL, &guest.err), &guest.err);
	}
	guest_capture(&guest, "kept");
}

static void child_process_captures_its_own_pages(void **state)
{
	CLEANUP(guest_stop) struct guest guest = guest_start(*state, "forked", SIZE, NULL);
	uint8_t childs[SIZE];
	int status;
	pid_t child;

	guest_write(&guest, 0, 1);
	guest_capture(&guest, "before");
	guest_write(&guest, 1, 1);
	memcpy(childs, guest.bytes, SIZE);
	childs[7 * PAGE_BYTES]++;
	child = fork();
	if (child == 0) {
		guest.ram[7 * PAGE_BYTES]++;
		_exit(layerfs_memory_capture(guest.memory, "childs", NULL, NULL) != 0);
	}
	assert_int_equal(waitpid(child, &status, 0), child);
	assert_int_equal(status, 0);
	assert_stored(*state, "childs", "memory", childs, SIZE);
	guest_capture(&guest, "parents");
}

static void protected_locked_and_borrowed_pages_are_captured_and_reset(void **state)
{
	CLEANUP(guest_stop) struct guest guest = guest_start(*state, "odd", SIZE, NULL);
	CLEANUP(closep) int other = memfd_create("other", MFD_CLOEXEC);

	guest_write(&guest, 0, 8);
	assert_int_equal(mprotect(guest.ram, PAGE_BYTES, PROT_NONE), 0);
	assert_int_equal(syscall(SYS_mlock, guest.ram + 9 * PAGE_BYTES, PAGE_BYTES), 0);
	/* Another file's page differs without being private. */
	assert_int_equal(write_all(other, guest.bytes + PAGE_BYTES, PAGE_BYTES), 0);
	memcpy(guest.bytes + 20 * PAGE_BYTES, guest.bytes + PAGE_BYTES, PAGE_BYTES);
	assert_ptr_not_equal(mmap(guest.ram + 20 * PAGE_BYTES, PAGE_BYTES, PROT_READ,
				  MAP_SHARED | MAP_FIXED, other, 0),
			     MAP_FAILED);
	guest_capture(&guest, "odd");

	assert_int_equal(munmap(guest.ram + 3 * PAGE_BYTES, PAGE_BYTES), 0);
	assert_refused(layerfs_memory_capture(guest.memory, "odd", NULL, &guest.err), -EFAULT,
		       &guest.err, "unmapped at offset 0x3000");
	assert_ok(layerfs_memory_reset(guest.memory, &guest.err), &guest.err);
	assert_same_pages(guest.ram, guest.bytes, SIZE);
}

struct busy_guest {
	struct guest *guest;
	pthread_mutex_t pause;
	atomic_bool done;
};

static void *keep_writing(void *context)
{
	struct busy_guest *busy = context;

	for (size_t i = 0; !busy->done; i++) {
		pthread_mutex_lock(&busy->pause);
		guest_write(busy->guest, i * 7 % 64, 1);
		pthread_mutex_unlock(&busy->pause);
		usleep(100);
	}
	return NULL;
}

static void writes_during_a_commit_go_to_the_next_snapshot(void **state)
{
	CLEANUP(guest_stop) struct guest guest = guest_start(*state, "busy", SIZE, NULL);
	struct busy_guest busy = { &guest, PTHREAD_MUTEX_INITIALIZER, false };
	static uint8_t paused[10][SIZE];
	char tags[ARRAY_SIZE(paused)][8];
	pthread_t thread;
	int ret = 0;

	guest_track(&guest);
	assert_int_equal(pthread_create(&thread, NULL, keep_writing, &busy), 0);
	for (size_t i = 0; ret == 0 && i < ARRAY_SIZE(paused); i++) {
		struct layerfs_capture *capture;

		snprintf(tags[i], sizeof(tags[i]), "busy%zu", i);
		pthread_mutex_lock(&busy.pause);
		memcpy(paused[i], guest.bytes, SIZE);
		ret = layerfs_capture_begin(guest.memory, &capture, &guest.err);
		pthread_mutex_unlock(&busy.pause);
		if (ret == 0)
			ret = layerfs_capture_commit(capture, tags[i], NULL, &guest.err);
	}
	busy.done = true;
	pthread_join(thread, NULL);
	assert_ok(ret, &guest.err);
	for (size_t i = 0; i < ARRAY_SIZE(paused); i++)
		assert_stored(*state, tags[i], "memory", paused[i], SIZE);
}

/* Makes sure that the store lacks the second block of a lazily pulled index. */
static void forget_later_hashes(const struct mounted *mounted, const char *tag)
{
	CLEANUP(layerfs_snapshot_closep) struct layerfs_snapshot *snapshot = NULL;
	struct partial partial;
	struct layerfs_error err;
	struct section index;

	assert_ok(layerfs_snapshot_open(mounted->store, tag, &snapshot, &err), &err);
	assert_ok(partial_open(mounted->store, snapshot_manifest(snapshot)->layers, &partial, &err),
		  &err);
	index = partial.header.index;
	partial_drop(&partial, (struct section){ index.offset + 2 * MIB, 1 });
	partial_close(&partial);
}

static void parent_may_be_lazily_pulled(void **state)
{
	/* More hashes than the first block of the index holds. */
	const size_t size = 66000 * PAGE_BYTES, last = size - PAGE_BYTES;
	const struct mounted *mounted = *state;
	struct layerfs_memory *memory;
	struct layerfs_error err;
	char command[256];
	uint8_t *ram;

	snprintf(command, sizeof(command),
		 "cd \"$0\" && head -c %zu /dev/zero | tr '\\0' x | \"$1\" --store origin import "
		 "-q - far >id && "
		 "\"$1\" --store store pull -q --lazy ./origin:far far >id",
		 size);
	assert_int_equal(run_and_wait((const char *[]){ "sh", "-ec", command, mounted->folder,
							program_path().text, NULL }),
			 0);
	forget_later_hashes(mounted, "far");
	assert_ok(layerfs_memory_map(mounted_path(mounted, "far").text, NULL, &memory, &err), &err);
	ram = layerfs_memory_address(memory);

	/* The old page is never read, so the mount has had no reason to fetch its hash. */
	assert_ok(layerfs_memory_discard(memory, last, PAGE_BYTES, &err), &err);
	ram[last] = 'y';
	assert_ok(layerfs_memory_capture(memory, "near", NULL, &err), &err);
	assert_memory_equal(ram + last - 1, "xy\0", 3);
	layerfs_memory_unmap(memory);
}

static size_t count_descriptors(void)
{
	CLEANUP(closedirp) DIR *dir = opendir("/proc/self/fd");
	size_t count = 0;

	while (readdir(dir))
		count++;
	return count;
}

static void generations_keep_descriptors_mappings_and_layers_bounded(void **state)
{
	enum {
		PAGES = 48
	};
	const char *asked = getenv("LAYERFS_TEST_GENERATIONS");
	size_t generations = asked ? strtoul(asked, NULL, 10) : 120, descriptors;
	CLEANUP(guest_stop) struct guest guest = guest_start(*state, "long", SIZE, NULL);

	descriptors = count_descriptors();
	for (size_t i = 0; i < generations; i++) {
		guest_write(&guest, i % PAGES, 1);
		assert_ok(layerfs_memory_capture(guest.memory, "long", NULL, &guest.err),
			  &guest.err);
		assert_int_equal(madvise(guest.ram, SIZE, MADV_DONTNEED), 0);
		assert_same_pages(guest.ram, guest.bytes, SIZE);
	}
	assert_int_equal(count_descriptors(), descriptors);
	assert_in_range(count_mappings(guest.ram, SIZE), 1, PAGES + 1);
	assert_in_range(shape_of(*state, "long").layers, 1, PAGES / 2);
}

static void reset_copies_from_more_layers_than_it_keeps_views_of(void **state)
{
	const size_t size = 512 * PAGE_BYTES;
	CLEANUP(guest_stop) struct guest guest = guest_start(*state, "deep", size, NULL);

	/* Of two sizes, so that there are too few of either to be merged. */
	for (size_t i = 0; i < 36; i++) {
		guest_write(&guest, i < 24 ? 16 * i : 400 + i, i < 24 ? 16 : 1);
		assert_ok(layerfs_memory_capture(guest.memory, "deep", NULL, &guest.err),
			  &guest.err);
	}
	assert_int_equal(shape_of(*state, "deep").layers, 37);
	guest_track(&guest);
	memset(guest.ram, 1, size);
	layerfs_memory_mark(guest.memory, 0, SIZE_MAX);
	assert_ok(layerfs_memory_reset(guest.memory, &guest.err), &guest.err);
	assert_same_pages(guest.ram, guest.bytes, size);
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(only_pages_that_differ_are_stored_as_an_import_would),
		cmocka_unit_test(any_length_maps_and_bytes_past_the_end_are_not_stored),
		cmocka_unit_test(file_keeps_its_name_and_no_other_file_rides_along),
		cmocka_unit_test(two_steps_store_the_moment_of_the_first),
		cmocka_unit_test(switch_back_after_a_commit_undoes_the_captured_writes),
		cmocka_unit_test(full_disk_forgets_no_page),
		cmocka_unit_test(nothing_is_released_unless_the_mount_serves_the_new_snapshot),
		cmocka_unit_test(tracked_capture_releases_pages_that_were_written_in_vain),
		cmocka_unit_test(process_that_dropped_its_privileges_is_told_what_to_do),
		cmocka_unit_test(moved_tags_and_gc_leave_the_current_snapshot_alone),
		cmocka_unit_test(child_process_captures_its_own_pages),
		cmocka_unit_test(protected_locked_and_borrowed_pages_are_captured_and_reset),
		cmocka_unit_test(writes_during_a_commit_go_to_the_next_snapshot),
		cmocka_unit_test(parent_may_be_lazily_pulled),
		cmocka_unit_test(reset_copies_from_more_layers_than_it_keeps_views_of),
		cmocka_unit_test(generations_keep_descriptors_mappings_and_layers_bounded),
	};

	need_fuse();
	return cmocka_run_group_tests(tests, mounted_setup, mounted_teardown);
}
