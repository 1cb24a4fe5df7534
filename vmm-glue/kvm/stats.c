#include "vmm-glue/kvm/stats.h"

#include <linux/kvm.h>
#include <string.h>
#include <sys/ioctl.h>

#include "support/cleanup.h"
#include "support/io.h"

bool stats_read(int fd, const char *name, uint64_t *value)
{
	CLEANUP(closep) int stats = ioctl(fd, KVM_GET_STATS_FD, 0);
	CLEANUP(freep) uint8_t *descriptors = NULL;
	struct kvm_stats_header header;
	size_t size;

	if (stats < 0 || pread_exact(stats, &header, sizeof(header), 0) < 0)
		return false;
	size = sizeof(struct kvm_stats_desc) + header.name_size;
	descriptors = calloc(header.num_desc, size);
	if (!descriptors ||
	    pread_exact(stats, descriptors, header.num_desc * size, header.desc_offset) < 0)
		return false; /* NOLINT(clang-analyzer-unix.Malloc) */

	for (size_t i = 0; i < header.num_desc; i++) {
		const struct kvm_stats_desc *descriptor = (const void *)(descriptors + i * size);

		if (strcmp(descriptor->name, name) == 0)
			return pread_exact(stats, value, sizeof(*value),
					   header.data_offset + descriptor->offset) == 0;
	}
	return false;
}
