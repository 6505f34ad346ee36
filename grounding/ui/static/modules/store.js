// One tab's records and operation log. It does no I/O.

/** @import { Direction, OperationLog, VisibilityTest } from "./operation-log.js" */
/** @import { Correction, Records, Write } from "./records.js" */
import { appendOperation, findOperation, revertOperation } from "./operation-log.js";
import { applyWrites, createRecords, diffRecords } from "./records.js";

export class AnnotationStore {
  records = createRecords();
  /** @type {OperationLog} */
  log = { undo: [], redo: [] };
  #onWrite;

  /** @param {(writes: Write[]) => void} onWrite Receives the records that this tab changes. */
  constructor(onWrite) {
    this.#onWrite = onWrite;
  }

  /**
   * Replace the records as an operation that can be undone.
   * @param {string} description
   * @param {Records} records
   * @param {{correction?: Correction, extendsLast?: boolean}} [options]
   */
  commitOperation(description, records, { correction, extendsLast = false } = {}) {
    const snapshot = this.records;
    const changes = this.saveRecords(records);
    if (!changes.length) return;
    this.log = appendOperation(this.log, { description, changes, snapshot, correction }, extendsLast);
  }

  /**
   * Replace the records without logging an operation.
   * @param {Records} records
   */
  saveRecords(records) {
    const changes = diffRecords(this.records, records);
    this.records = records;
    if (changes.length) this.#onWrite(changes.map(({ collection, id, value }) => ({ collection, id, value })));
    return changes;
  }

  /** @param {Write[]} writes From the database or another tab. */
  receiveWrites(writes) {
    this.records = applyWrites(this.records, writes);
  }

  /**
   * @param {Direction} direction
   * @param {VisibilityTest} isVisible
   */
  canRevert(direction, isVisible) {
    return findOperation(this.log, direction, isVisible) !== undefined;
  }

  /**
   * Undo or redo. `isReverted` is false if all of the operation's values have changed since.
   * @param {Direction} direction
   * @param {VisibilityTest} isVisible
   */
  revertLast(direction, isVisible) {
    const operation = findOperation(this.log, direction, isVisible);
    if (!operation) return null;
    const { records, log, isReverted } = revertOperation(this.records, this.log, direction, operation);
    this.log = log;
    this.saveRecords(records);
    return { description: operation.description, isReverted };
  }
}
