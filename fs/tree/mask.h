/*
 * Which pages of each layer a tenant's snapshots show. In the layer's own files the others are
 * holes, since a secret that a guest has overwritten still lies in the layer below.
 *
 * A capture or a repair can add pages, and gc can take some, after the kernel has cached them. So a
 * mask has a number, and the same file under another mask is another inode.
 */
#pragma once

#include "fs/tree/tenant.h"
#include "layers/read/stack.h"

/* Thread-safe. It lasts as long as the worker. */
struct masks;

/* NULL without memory. */
struct masks *masks_new(struct layerfs_store *store, struct tenant *tenant);

/* The number of @layer's mask, for key_with_mask(). 0 if no page is hidden. */
int mask_number(struct masks *masks, const struct layer *layer, uint32_t *number,
		const struct read_mode *mode, struct layerfs_error *err);
/* Takes the hidden pages out of a stack_of_layer(). @number is that of its inode. */
int mask_apply(struct masks *masks, uint32_t number, struct stack *view,
	       const struct read_mode *mode, struct layerfs_error *err);
