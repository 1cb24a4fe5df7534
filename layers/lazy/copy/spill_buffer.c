#include "layers/lazy/copy/spill_buffer.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/random.h>

#define MAX_HEAP_BYTES (16 * MIB)
#define SUFFIX ".0"

/* Without O_TMPFILE, which NFS lacks. gc takes one that a crash leaves for a stray copy. */
static int create_nameless_file(const struct layerfs_store *store)
{
	int folder = store->area_fds[AREA_PARTIAL], fd;
	char name[ID_HEX_DIGITS + sizeof(SUFFIX)];
	struct layerfs_id random;

	if (getrandom(&random, sizeof(random), 0) < 0)
		return negative_errno();
	snprintf(name, sizeof(name), "%s" SUFFIX, id_hex(&random).text);
	fd = openat(folder, name, O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
	if (fd < 0)
		return negative_errno();
	unlinkat(folder, name, 0);
	return fd;
}

static int map_nameless_file(const struct layerfs_store *store, size_t size, uint8_t **bytes)
{
	CLEANUP(closep) int fd = create_nameless_file(store);
	void *address;
	int ret;

	/* With its space taken now, a full disk cannot become a SIGBUS. */
	ret = fd < 0 ? fd : -posix_fallocate(fd, 0, (off_t)size);
	if (ret < 0)
		return ret;
	address = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
	if (address == MAP_FAILED)
		return negative_errno();
	*bytes = address;
	return 0;
}

int spill_buffer_reserve(struct spill_buffer *buffer, const struct layerfs_store *store,
			 size_t size)
{
	int ret = -ENOMEM;

	if (buffer->bytes && size <= buffer->size)
		return 0;
	spill_buffer_free(buffer);
	if (size > MAX_HEAP_BYTES)
		ret = map_nameless_file(store, size, &buffer->bytes);
	else
		buffer->bytes = malloc(MAX(size, 1));
	buffer->size = buffer->bytes ? size : 0;
	return buffer->bytes ? 0 : ret;
}

void spill_buffer_free(struct spill_buffer *buffer)
{
	if (buffer->size > MAX_HEAP_BYTES)
		munmap(buffer->bytes, buffer->size);
	else
		free(buffer->bytes);
	*buffer = (struct spill_buffer){ 0 };
}
