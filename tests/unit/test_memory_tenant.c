/* The library's captures through a mount with --only. */
#include <sys/stat.h>

#include "tests/fixtures/mapped.h"

#define SIZE (64 * PAGE_BYTES)

/* The same store, through a further mount. */
static struct mounted tenant;

static void mount_only(const struct mounted *whole, const char *tag)
{
	tenant = *whole;
	snprintf(tenant.mount, sizeof(tenant.mount), "%s/for %s", whole->folder, tag);
	assert_int_equal(mkdir(tenant.mount, 0700), 0);
	assert_int_equal(mounted_run(whole, "mount", "--only", tag, tenant.mount, NULL), 0);
}

/* Lazily, since a test that failed still has its mappings. */
static int unmount(void **state)
{
	return mounted_run(*state, "umount", "--lazy", tenant.mount, NULL);
}

static void assert_maps(const char *tag, const uint8_t *bytes)
{
	struct layerfs_memory *memory;
	struct layerfs_error err;

	assert_ok(layerfs_memory_map(mounted_path(&tenant, tag).text, NULL, &memory, &err), &err);
	assert_same_pages(layerfs_memory_address(memory), bytes, SIZE);
	layerfs_memory_unmap(memory);
}

static void chain_of_captures_is_mapped_from_the_tenants_mount(void **state)
{
	CLEANUP(guest_stop) struct guest guest = guest_start(*state, "base", SIZE, NULL);

	guest_write(&guest, 3, 9);
	guest_capture(&guest, "wiped");
	mount_only(*state, "wiped");
	assert_ok(layerfs_memory_restore(guest.memory, mounted_path(&tenant, "wiped").text,
					 &guest.err),
		  &guest.err);
	for (size_t page = 10; page < 14; page++) {
		const char *tag = page % 2 ? "wiped" : "next";

		guest_write(&guest, page, 2);
		guest_capture(&guest, tag);
		assert_int_equal(guest_usage(&guest).private_bytes, 0);
		assert_maps(tag, guest.bytes);
	}
	assert_int_equal(access(mounted_path(&tenant, "base").text, F_OK), -1);
}

static void base_of_a_cold_boot_is_shown_too(void **state)
{
	static const uint8_t zeros[SIZE];
	CLEANUP(guest_stop)
	struct guest guest = { .mounted = *state, .size = SIZE, .bytes = calloc(1, SIZE) };

	mounted_import(*state, "other", NULL, zeros, SIZE);
	mount_only(*state, "other");
	assert_ok(layerfs_memory_create(tenant.mount, SIZE, NULL, &guest.memory, &guest.err),
		  &guest.err);
	guest.ram = layerfs_memory_address(guest.memory);
	guest_write(&guest, 1, 5);
	guest_capture(&guest, "booted");
	assert_maps("booted", guest.bytes);
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test_teardown(chain_of_captures_is_mapped_from_the_tenants_mount,
					  unmount),
		cmocka_unit_test_teardown(base_of_a_cold_boot_is_shown_too, unmount),
	};

	need_fuse();
	return cmocka_run_group_tests(tests, mounted_setup, mounted_teardown);
}
