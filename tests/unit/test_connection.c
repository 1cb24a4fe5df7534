/* The answer to the kernel's INIT, under settings that only this process sees. */
#include "tests/fixtures/fixture.h"

#include <sched.h>
#include <stdio.h>
#include <sys/mount.h>
#include <sys/socket.h>
#include <sys/stat.h>

#include "fs/daemon/connection.h"
#include "support/bytes.h"

#define TIMEOUT_FLAG (1U << 10) /* of flags2 */

static void set(const char *path, int value)
{
	FILE *file = fopen(path, "we");

	assert_true(file && fprintf(file, "%d\n", value) > 0 && fclose(file) == 0);
}

/* The timeout that the mount asks for, or 0. */
static unsigned greet(uint32_t offered_flags2)
{
	const struct {
		struct fuse_in_header header;
		struct fuse_init_in offer;
	} request = { { .opcode = FUSE_INIT },
		      { .major = 7, .minor = 43, .flags = ~0U, .flags2 = offered_flags2 } };
	struct {
		struct fuse_out_header header;
		struct fuse_init_out answer;
	} reply;
	struct layerfs_error err;
	int ends[2];

	assert_int_equal(socketpair(AF_UNIX, SOCK_DGRAM, 0, ends), 0);
	assert_int_equal(write(ends[0], &request, sizeof(request)), sizeof(request));
	assert_ok(connection_greet(ends[1], &(struct mount_options){ 0 }, &err), &err);
	assert_int_equal(read(ends[0], &reply, sizeof(reply)), sizeof(reply));
	close(ends[0]);
	close(ends[1]);
	if (!(reply.answer.flags & FUSE_INIT_EXT))
		return 0;
	assert_int_equal(reply.answer.flags2, TIMEOUT_FLAG);
	/* After flags2 and max_stack_depth. */
	return (unsigned)load_le(
		(uint8_t *)&reply.answer + offsetof(struct fuse_init_out, flags2) + 8, 2);
}

static void the_longest_timeout_is_asked_for_only_where_there_is_one(void **state)
{
	static const struct {
		int usual, most;
		uint32_t offered;
		unsigned asked;
	} cases[] = {
		{ 0, 0, ~0U, 0 },
		{ 30, 0, ~0U, 65535 },
		{ 30, 600, ~0U, 600 },
		{ 30, 0, ~TIMEOUT_FLAG, 0 },
	};

	for (size_t i = 0; i < ARRAY_SIZE(cases); i++) {
		set("/proc/sys/fs/fuse/default_request_timeout", cases[i].usual);
		set("/proc/sys/fs/fuse/max_request_timeout", cases[i].most);
		assert_int_equal(greet(cases[i].offered), cases[i].asked);
	}
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(the_longest_timeout_is_asked_for_only_where_there_is_one),
	};

	if (unshare(CLONE_NEWNS) < 0 || mount(NULL, "/", NULL, MS_REC | MS_PRIVATE, NULL) < 0 ||
	    mount("none", "/proc/sys/fs", "tmpfs", 0, NULL) < 0 ||
	    mkdir("/proc/sys/fs/fuse", 0755) < 0) {
		perror("SKIPPED: cannot make a mount namespace");
		return EXIT_SKIPPED;
	}
	return cmocka_run_group_tests(tests, NULL, NULL);
}
