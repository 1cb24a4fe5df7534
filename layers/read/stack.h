/* A flat file: its layers, resolved once into a sorted map. */
#pragma once

#include "layers/read/layer.h"
#include "layers/store/manifest.h"

/* Pages that one extent gives. Pages in no run are holes. */
struct stack_run {
	uint64_t page, count;
	/* Data and copy: the number of the first data page, in stack_run_source(). */
	uint64_t data_page;
	uint32_t layer; /* whose extent this is */
	enum extent_kind kind;
};

/* Immutable and thread-safe. It takes no lease: its owner holds one. */
struct stack {
	uint64_t length; /* bytes */
	struct layer **layers;
	size_t layer_count;
	struct stack_run *runs;
	size_t run_count;
	uint64_t data_pages; /* that are neither holes nor zero runs */
};

/* Opens the layers of a manifest's file. Any damage to their extents fails it. */
int stack_open(struct layerfs_store *store, const struct manifest_entry *file, struct stack **stack,
	       const struct read_mode *mode, struct layerfs_error *err);
/* @top over @below, without the layers that then give no page. Either may be NULL. */
int stack_extend(const struct stack *below, struct layer *top, uint64_t length,
		 struct stack **stack, struct layerfs_error *err);

enum layer_view {
	LAYER_FLAT,   /* its data pages at their offsets */
	LAYER_PACKED, /* its data pages, one after the other */
};
int stack_of_layer(struct layer *layer, enum layer_view view, struct stack **stack,
		   struct layerfs_error *err);

void stack_free(struct stack *stack);
DEFINE_CLEANUP(struct stack *, stack_free)

/* The layer that stores the pages of a data or copy run. */
static inline struct layer *stack_run_source(const struct stack *stack, const struct stack_run *run)
{
	return stack->layers[run->kind == EXTENT_COPY ? 0 : run->layer];
}

/* The position of the first run that ends after @page; run_count if there is none. */
size_t stack_find(const struct stack *stack, uint64_t page);
/* The first page at or after @page that is not known to be zero, or pages_in(length). */
uint64_t stack_next_data(const struct stack *stack, uint64_t page);
/* The first page at or after @page that is known to be zero, or pages_in(length). */
uint64_t stack_next_hole(const struct stack *stack, uint64_t page);

/* The hashes of @count pages, from the indexes alone. Zero pages get 32 zero bytes. */
int stack_page_hashes(const struct stack *stack, uint64_t page, size_t count,
		      uint8_t (*hashes)[SHA256_BYTES], const struct read_mode *mode,
		      struct layerfs_error *err);
