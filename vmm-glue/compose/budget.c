#include "vmm-glue/compose/budget.h"

#include <stdatomic.h>

#include "support/macros.h"
#include "support/proc.h"

#define KERNEL_DEFAULT ((size_t)65530)
/* These take a tenth of a second to make, however many the kernel would allow. */
#define MOST_FOR_A_RANGE ((size_t)32768)

static atomic_size_t in_use;

static size_t kernel_limit(void)
{
	static atomic_size_t known;

	if (!known) {
		long limit = kernel_setting("/proc/sys/vm/max_map_count");

		known = limit > 0 ? (size_t)limit : KERNEL_DEFAULT;
	}
	return known;
}

size_t budget_pool(void)
{
	return kernel_limit() / 4 * 3;
}

size_t budget_beside(size_t others)
{
	/* Half of what is free stays with the ranges to come. */
	return others + 2 > budget_pool() ? 1 : MIN((budget_pool() - others) / 2, MOST_FOR_A_RANGE);
}

size_t budget_allowance(size_t held)
{
	return budget_beside(in_use - held);
}

void budget_account(size_t *held, size_t mappings)
{
	in_use += mappings - *held;
	*held = mappings;
}
