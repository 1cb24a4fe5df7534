/* The one checked read: into private memory, decompress, hash, and only then return. */
#pragma once

#include "layers/read/decoder.h"
#include "layers/read/stack.h"

/* A good read_mode.ahead for one who reads on and on. */
#define MAX_AHEAD_PAGES (8 * MIB / PAGE_BYTES)

/* Buffers, for one thread at a time. Reading with it allocates nothing. */
struct reader;

/* Has some pages at less cost than their layers. They are checked like any others. */
struct page_supplier {
	bool (*supply)(struct page_supplier *supplier, const struct layer *layer,
		       uint64_t data_page, uint8_t *page);
};

int reader_new(const struct read_mode *mode, struct reader **reader, struct layerfs_error *err);
void reader_free(struct reader *reader);
DEFINE_CLEANUP(struct reader *, reader_free)

/* The owner may change these two between reads. */
struct read_mode *reader_mode(struct reader *reader);
struct reader_counts *reader_counts(struct reader *reader);
/* From now on, ask @supplier first, unless it is NULL. */
void reader_set_supplier(struct reader *reader, struct page_supplier *supplier);
/* From now on, fail also for damage that changes no page. */
void reader_demand_checksums(struct reader *reader);

/*
 * Fills @buf with @count whole pages of @stack; the last page of a file is padded with zeros.
 * -EBADMSG names the layer and the offset of the first page that cannot be proved. After any
 * failure @buf holds nothing usable.
 */
int reader_read_pages(struct reader *reader, const struct stack *stack, void *buf, uint64_t page,
		      size_t count, struct layerfs_error *err);
/* The same for @count pages in any order, which arrive packed. */
int reader_gather(struct reader *reader, const struct stack *stack, void *buf,
		  const uint64_t *pages, size_t count, struct layerfs_error *err);
/* The same for any bytes. -ERANGE if they pass the end. */
int reader_read(struct reader *reader, const struct stack *stack, void *buf, size_t len,
		uint64_t offset, struct layerfs_error *err);
