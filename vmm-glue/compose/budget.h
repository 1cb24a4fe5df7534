/* The kernel gives a process only so many mappings, which all its composed ranges must share. */
#pragma once

#include <stddef.h>

/* How many all of them may have. A quarter of the limit stays with the program. */
size_t budget_pool(void);
/* How many one range may have beside @others. At least 1. */
size_t budget_beside(size_t others);
/* The same for a range of this process that now accounts for @held. */
size_t budget_allowance(size_t held);
/* Sets *@held, the mappings that one range accounts for, to @mappings. */
void budget_account(size_t *held, size_t mappings);
